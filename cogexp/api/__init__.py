"""The Python API: whole jobs, the tools, and the loop for a model that you hold."""
