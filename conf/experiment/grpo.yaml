# @package _global_
# Learn from a reward. Set data.path, and objective.reward to a metric or to your own scorer.
defaults:
  - override /objective: grpo
