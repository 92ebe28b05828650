# Gated: accept its terms on the Hub, then run `hf auth login`.
name: meta-llama/Llama-3.2-1B-Instruct
