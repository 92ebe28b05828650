# @package _global_
# Fine-tune on chats with tool calls. Such data sets are often small.
data:
  eval_fraction: 0.2
optimizer:
  lr: 2.0e-4
trainer:
  global_batch_size: 8
  epochs: 3
