# @package _global_
# Jobs side by side on this machine. joblib divides the cores among them.
defaults:
  - override /hydra/launcher: joblib
hydra:
  mode: MULTIRUN # a single run would ignore the launcher
  launcher:
    n_jobs: 2
    batch_size: 1
