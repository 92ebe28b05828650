"""The Hydra side of `python -m cogexp.train`. DictConfig goes no further than this package."""
