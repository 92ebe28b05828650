# For a GPU with memory to spare.
micro_tokens: 16384
device: cuda
