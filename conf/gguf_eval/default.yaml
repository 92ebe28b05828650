quant: [Q8_0, Q4_K_M, Q4_0]
