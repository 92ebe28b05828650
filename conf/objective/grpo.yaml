# @package _global_
# Group relative policy optimization: learn from objective.reward.
objective:
  name: grpo
optimizer:
  lr: 5.0e-5
trainer:
  global_batch_size: 8 # prompts, each with objective.group_size replies
