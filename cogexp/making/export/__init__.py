"""Writing a saved model as GGUF, and proving that the file is the same model."""
