# Supervised fine-tuning, and pre-training: learn the rows' own tokens.
name: sft
