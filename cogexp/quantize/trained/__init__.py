"""Quantization-aware training (QAT), with the weights held to the grids of the GGUF file."""
