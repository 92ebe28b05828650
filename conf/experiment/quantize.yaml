# @package _global_
# Export, quantize and score model.name as it is. Set data.path to what it should be scored on.
trainer:
  max_steps: 0
