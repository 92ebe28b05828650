"""The ways from a config to a run folder. They alone see the whole config."""
