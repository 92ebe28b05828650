"""Finding out, by experiment, why a GGUF file misbehaves."""
