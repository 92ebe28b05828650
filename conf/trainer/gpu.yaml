micro_tokens: 8192
device: cuda
