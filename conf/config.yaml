# `schema` holds every key with its default, from the dataclasses in cogexp/config/.
# The files of each group state only what differs.
defaults:
  - schema
  - model: smollm2-135m
  - data: rts
  - objective: sft
  - optimizer: adamw
  - precision: auto
  - trainer: default
  - callbacks: default
  - gguf_eval: default
  - logger: wandb
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job:
    name: cogexp
  callbacks:
    note_sweep:
      _target_: cogexp.launch.sweep.NoteSweep
  help:
    app_name: cogexp
    header: |
      Train a language model, export it to GGUF, quantize it, and score each file.

        python -m cogexp.train +experiment=instruct
        python -m cogexp.train +experiment=instruct data.path=faq.csv optimizer.lr=3e-5
        python -m cogexp.train -m +experiment=instruct optimizer.lr=3e-5,1e-4
