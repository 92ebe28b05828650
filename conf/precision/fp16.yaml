# Matrix products in fp16, with loss scaling: for GPUs without bf16.
name: fp16
