# The fastest that the hardware has instructions for.
name: auto
