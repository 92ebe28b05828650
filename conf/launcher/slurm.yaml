# @package _global_
# One Slurm job for each of the sweep's jobs. Add hydra.launcher.partition and gpus_per_node.
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  launcher:
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 240
  job:
    env_set:
      OMP_NUM_THREADS: ${hydra.launcher.cpus_per_task}
