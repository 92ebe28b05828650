# @package _global_
# Train an adapter, save it, and ship the merged model.
model:
  lora_rank: 16
optimizer:
  lr: 1.0e-3
