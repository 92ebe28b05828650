# @package _global_
# Three learning rates and four levels: three trainings, twelve files, one pick.
defaults:
  - instruct
  - _self_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.lr: 3e-5,1e-4,3e-4
      gguf_eval.quant: Q8_0,Q4_K_M,Q4_0,Q2_K
