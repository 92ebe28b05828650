micro_tokens: 512
gradient_checkpointing: true
