micro_tokens: 256
gradient_checkpointing: true
