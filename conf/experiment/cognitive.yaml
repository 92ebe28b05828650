# @package _global_
# A model with a memory module, and the callback that watches its state.
defaults:
  - override /model: memory
  - override /gguf_eval: none # GGUF has no way to express the memory
data:
  max_length: 256
optimizer:
  lr: 3.0e-3
trainer:
  global_batch_size: 8
  max_steps: 200
callbacks:
  cognitive_state:
    log_every: 10
