# The smallest instruct Mistral. Full fine-tuning would need over 100 GB.
name: mistralai/Mistral-7B-Instruct-v0.3
lora_rank: 16
