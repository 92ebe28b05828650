# Gated: accept its terms on the Hub, then run `hf auth login`.
name: google/gemma-3-270m-it
