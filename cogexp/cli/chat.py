"""`cogexp chat`: talk to a GGUF file in the terminal."""

import argparse
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from cogexp.cli.arguments import add_replying, replying
from cogexp.core import console
from cogexp.core.errors import LlamaError

if TYPE_CHECKING:
    from cogexp.api.conversation import Conversation

_NEW, _QUIT = "/new", "/quit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or a run or sweep folder for its pick")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--tools", metavar="FILE", help="a JSON file with the tools to offer")
    add_replying(parser)


def start(options: argparse.Namespace) -> "Conversation":
    from cogexp.api.conversation import Conversation
    from cogexp.api.model import find_model
    from cogexp.data.records.calls import read_tool_list

    model = find_model(options.model)
    system = [{"role": "system", "content": options.system}] if options.system else []
    tools = read_tool_list(options.tools) if options.tools else []
    return Conversation(model.path, replying(options, model), system, tools)


def run(options: argparse.Namespace) -> int:
    conversation, at_a_terminal = start(options), sys.stdin.isatty()
    opening = conversation.messages
    if at_a_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and a history)
        console.say(f"{_NEW} forgets what was said. {_QUIT} or Ctrl-D ends.")
    while True:
        try:
            text = input("> " if at_a_terminal else "").strip()
        except EOFError:
            return 0
        if text == _QUIT:
            return 0
        if text == _NEW:
            conversation.messages = opening
        elif text:
            _answer(conversation, text, at_a_terminal)


def _answer(conversation: "Conversation", text: str, at_a_terminal: bool) -> None:
    try:
        said = conversation.say(text, lambda x: print(console.printable(x), end="", flush=True))
        print(flush=True)
        if not said.ended:
            console.say("The reply was cut off. --max-reply-tokens raises the limit.")
    except (KeyboardInterrupt, LlamaError) as error:
        if not at_a_terminal:
            raise
        console.say(f"\n{error} {_NEW} starts afresh." if isinstance(error, LlamaError) else "")
