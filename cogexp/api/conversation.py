"""A conversation with a GGUF file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from cogexp.core.errors import LlamaError
from cogexp.data.examples import Record
from cogexp.runtime.asking import Replying, Said, replies
from cogexp.runtime.llama.child import report, run_in_child


@dataclass
class Conversation:
    model: Path
    how: Replying
    messages: list[Record] = field(default_factory=list)
    tools: list[Record] = field(default_factory=list)

    def say(self, text: str, show: Callable[[str], None] = lambda piece: None) -> Said:
        """`show` gets the reply a piece at a time."""
        asked = [*self.messages, {"role": "user", "content": text}]
        chat = {"messages": asked} | ({"tools": self.tools} if self.tools else {})
        said = run_in_child(_reply, self.model, chat, self.how, doing="replying", on_progress=show)
        if said.trouble:
            raise LlamaError(f"{self.model} cannot reply: {said.trouble}.")
        self.messages = [*asked, {"role": "assistant", "content": said.text}]
        return said


def _reply(model: Path, chat: Record, how: Replying) -> Said:
    shown = 0

    def watch(text: str, _: int) -> bool:
        nonlocal shown
        whole = text.rstrip("\ufffd")  # a character may take several tokens
        report(whole[shown:])
        shown = len(whole)
        return False

    [[said]] = replies(model, [chat], how, watch)
    return said
