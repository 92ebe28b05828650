# @package _global_
# One Slurm job for each of the sweep's jobs. Add hydra.launcher.partition and gpus_per_node.
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  mode: MULTIRUN # a single run would ignore the launcher
  launcher:
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 240
    max_num_timeout: 10 # a job that runs out of time is queued again, and goes on from its checkpoint
  job:
    env_set:
      OMP_NUM_THREADS: ${hydra.launcher.cpus_per_task}
