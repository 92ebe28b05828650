# @package _global_
# Jobs on Ray: a local instance, or the cluster in RAY_ADDRESS. Each gets num_cpus threads.
defaults:
  - override /hydra/launcher: ray
hydra:
  mode: MULTIRUN # a single run would ignore the launcher
  launcher:
    ray:
      init:
        include_dashboard: false
        object_store_memory: null # the plugin would set a size, which a running cluster refuses
      remote:
        num_cpus: 1
        num_gpus: 0
