# Keeps almost no state. Its rate is relative to the size of each weight.
_target_: torch.optim.Adafactor
lr: 1.0e-3
