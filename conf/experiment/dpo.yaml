# @package _global_
# Learn from preferences. Set data.path to rows with a chosen and a rejected answer.
defaults:
  - override /objective: dpo
