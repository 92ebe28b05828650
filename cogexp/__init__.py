"""Train a small language model, ship it as a GGUF file, and measure the file that ships."""
