# The smallest usual levels, rounded with an importance matrix.
method: imatrix
quant: [IQ4_XS, Q3_K_M, Q2_K, IQ2_M]
