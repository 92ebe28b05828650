# @package _global_
# Jobs on Ray: a local instance, or the cluster in RAY_ADDRESS. Each gets num_cpus threads.
defaults:
  - override /hydra/launcher: ray
hydra:
  launcher:
    ray:
      init:
        include_dashboard: false
      remote:
        num_cpus: 1
        num_gpus: 0
