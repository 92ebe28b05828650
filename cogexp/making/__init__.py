"""From a trained model to GGUF files: export, quantization and pruning."""
