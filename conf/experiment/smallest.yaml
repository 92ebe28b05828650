# @package _global_
# The smallest file that does the task. Where the answers have a frame, a sentence encoder teaches
# a tiny model. Otherwise: train, then prune, distil and quantize step by step.
defaults:
  - instruct
  - _self_
shrink:
  search: true
  vocabulary: true
gguf_eval:
  method: tuned
  # Each size is tried at the first level. A pruned one that holds is trained on the others' grids.
  quant: [Q4_0, Q3_K_S, Q2_K]
pick:
  against: full
  accuracy_tolerance: 0.02
