eval:
  every: 20
early_stopping:
  patience: 3
