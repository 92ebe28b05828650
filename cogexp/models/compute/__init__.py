"""Running a model in torch: the device, packed rows, and fast forms of its layers."""
