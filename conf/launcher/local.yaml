# @package _global_
# submitit without Slurm, to try a cluster's sweep here. It starts every job at once.
# Jobs see no GPU without hydra.launcher.gpus_per_node.
defaults:
  - override /hydra/launcher: submitit_local
hydra:
  mode: MULTIRUN # a single run would ignore the launcher
  launcher:
    cpus_per_task: 1
    timeout_min: 240
  job:
    env_set:
      OMP_NUM_THREADS: ${hydra.launcher.cpus_per_task}
