"""The `cogexp` command. Each tool is a module here with `add_arguments` and `run`."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from cogexp.core import console
from cogexp.core.errors import CogexpError, ConfigError
from cogexp.core.libraries import quieten

TOOLS = {
    "preview": "show how a data file is read, and which tokens are trained on",
    "predict": "a reply for each row of a data file",
    "chat": "talk to a GGUF file in the terminal",
    "evaluate": "score GGUF files side by side",
    "doctor": "find out why a GGUF file misbehaves",
    "compare": "table, report and pick for any runs or sweeps",
    "dashboard": "open a run or a sweep in wandb's viewer for the terminal",
    "store": "show or prune what the store holds",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="cogexp", epilog="To train: python -m cogexp.train +experiment=instruct"
    )
    tools = parser.add_subparsers(dest="tool", required=True, metavar="TOOL")
    quieten()
    gc.set_threshold(100_000)  # a tool keeps most of the rows that it reads, so looking is in vain
    console.survive_any_encoding()
    for name, summary in TOOLS.items():
        tool = tools.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if list(arguments[:1]) == [name]:  # importing only this one keeps start-up quick
            import_module(f"cogexp.cli.{name}").add_arguments(tool)
    options = parser.parse_args(arguments)
    module = import_module(f"cogexp.cli.{vars(options).pop('tool')}")
    try:
        return int(module.run(options))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CogexpError, OSError) as error:
        console.fail(str(error))
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
