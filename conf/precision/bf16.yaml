# Matrix products in bf16; trained weights stay in fp32.
name: bf16
