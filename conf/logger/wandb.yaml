# Online if you have run `wandb login`, and offline otherwise. It never prompts.
name: wandb
project: ${oc.env:WANDB_PROJECT,cogexp}
