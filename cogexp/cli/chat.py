"""`cogexp chat`: talk to a GGUF file in the terminal."""

import argparse
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from cogexp.cli.arguments import add_replying, keywords
from cogexp.core import console
from cogexp.core.errors import LlamaError

if TYPE_CHECKING:
    from cogexp.api.loaded import LoadedModel

_NEW, _QUIT = "/new", "/quit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or a run or sweep folder for its pick")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--tools", metavar="FILE", help="a JSON file with the tools to offer")
    add_replying(parser)


def run(options: argparse.Namespace) -> int:
    from cogexp.api.loaded import load

    with load(options.model, **keywords(options, "model")) as model, suppress(EOFError):
        _converse(model, sys.stdin.isatty())
    return 0


def _converse(model: "LoadedModel", at_a_terminal: bool) -> None:
    if at_a_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and a history)
        console.say(f"{_NEW} forgets what was said. {_QUIT} or Ctrl-D ends.")
    history: list[tuple[str, str]] = []
    while (text := input("> " if at_a_terminal else "").strip()) != _QUIT:
        if text == _NEW:
            history = []
        elif text:
            try:
                history.append((text, _answer(model, text, history)))
            except (KeyboardInterrupt, LlamaError) as error:
                if not at_a_terminal:
                    raise
                failed = isinstance(error, LlamaError)
                console.say(f"\n{error} {_NEW} starts afresh." if failed else "")


def _answer(model: "LoadedModel", text: str, history: list[tuple[str, str]]) -> str:
    reply = model.stream(text, history, lambda x: print(console.printable(x), end="", flush=True))
    print(flush=True)
    if not reply.ended:
        console.say("The reply was cut off. --max-reply-tokens raises the limit.")
    return reply
