# @package _global_
# Search the learning rate for the best pick.metric: the pick's, or that of the one level asked for.
defaults:
  - override /hydra/sweeper: optuna
hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 8
    n_jobs: 1
    sampler:
      seed: 0
      n_startup_trials: 4
    params:
      optimizer.lr: tag(log, interval(1e-5, 1e-3))
