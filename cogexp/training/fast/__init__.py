"""The fast path: the plain path's loss and gradients, without its needless work."""
