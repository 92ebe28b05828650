"""Running a model in torch: the device, packed rows, and fast kernels for them."""
