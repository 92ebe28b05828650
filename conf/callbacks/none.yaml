# Held-out loss is still measured before and after training.
eval:
  every: 0
cognitive_state:
  log_every: 0
epoch_loss: false
checkpoint_table: false
