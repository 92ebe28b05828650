# @package _global_
# Fine-tune SmolLM2-135M-Instruct, by default on the bundled game orders.
optimizer:
  lr: 2.0e-4
trainer:
  global_batch_size: 16
