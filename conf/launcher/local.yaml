# @package _global_
# submitit without Slurm, to try a cluster's sweep here. It starts every job at once.
defaults:
  - override /hydra/launcher: submitit_local
hydra:
  launcher:
    cpus_per_task: 1
    timeout_min: 240
  job:
    env_set:
      OMP_NUM_THREADS: ${hydra.launcher.cpus_per_task}
