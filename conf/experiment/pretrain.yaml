# @package _global_
# Train a tokenizer and a small Llama from nothing. Set data.path to your text.
defaults:
  - override /model: small-llama
data:
  max_length: 256
optimizer:
  lr: 2.0e-3
  weight_decay: 0.1
  schedule: wsd
trainer:
  global_batch_size: 8
  max_steps: 400
  micro_tokens: 2048
  save_steps: 200
