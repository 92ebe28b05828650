# @package _global_
# Direct preference optimization, on rows with a chosen and a rejected answer.
objective:
  name: dpo
optimizer:
  lr: 1.0e-5 # at the usual rate, DPO can ruin the replies
