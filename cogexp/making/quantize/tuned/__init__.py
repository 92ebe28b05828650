"""Tuned quantization: better values on llama.cpp's own grids. docs/export.md has the method."""
