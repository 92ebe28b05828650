eval:
  every: 200
