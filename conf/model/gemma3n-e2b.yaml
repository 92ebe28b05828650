# Gated: accept its licence on the Hub, and run `hf auth login`.
# Its vision tower needs `pip install timm` to load.
name: google/gemma-3n-E2B-it
