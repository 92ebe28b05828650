"""Task models: a tiny model that a sentence encoder teaches, trained at its final size."""
