"""The public surface, a name to a line."""

import argparse
import inspect
from importlib import import_module

import cogexp
from cogexp.cli import TOOLS
from cogexp.core.config.experiment import defaults
from cogexp.launch.overrides import all_keys
from cogexp.launch.start import CONF


def flags():
    found = {}
    for tool in TOOLS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"cogexp.cli.{tool}").add_arguments(parser)
        found[tool] = list(parser._option_string_actions)
    return found


def _arguments():
    functions = {name: getattr(cogexp, name) for name in cogexp.__all__ if name != "CogexpError"}
    for name in ("train", "save", "push_to_hub"):
        functions[f"CognitiveTrainer.{name}"] = getattr(cogexp.CognitiveTrainer, name)
    for name, function in functions.items():
        for place, argument in enumerate(inspect.signature(function).parameters.values()):
            how = "keyword" if argument.kind == argument.KEYWORD_ONLY else place
            yield f"argument {name} {argument.name} {how}"


def surface():
    return {
        *(f"import {name}" for name in cogexp.__all__),
        *_arguments(),
        *(f"key {key}" for key in all_keys(defaults())),
        *(f"choice {path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml")),
        *(f"option {tool} {flag}" for tool, own in flags().items() for flag in own),
    }
