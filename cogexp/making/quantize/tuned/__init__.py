"""Tuned quantization: better values on llama.cpp's own grids. docs/tuning.md has the method."""
