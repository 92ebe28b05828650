"""Finding, building and saving models and their tokenizers."""
