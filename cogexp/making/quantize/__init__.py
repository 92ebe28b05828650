"""Making smaller GGUF files from the reference file."""
