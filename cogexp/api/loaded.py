"""A model that stays loaded. llama.cpp holds it in a child process, so a crash ends only that."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from cogexp.api.model import find_model
from cogexp.api.options import ChatOptions
from cogexp.api.predictions import Mishaps, Reply, Rows
from cogexp.api.rows import as_path
from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.errors import CogexpError, DataError, LlamaError
from cogexp.core.store import Store
from cogexp.data.read.rows import BadRow
from cogexp.data.records.calls import read_tool_list
from cogexp.data.records.chats import read_turns
from cogexp.data.records.reading import ReadCounts
from cogexp.runtime.asking import Chat, preload, reply_to, report_replies
from cogexp.runtime.llama.child import Child

History = Iterable[Mapping[str, Any] | Sequence[str]]

_ROLES = ("system", "user", "assistant")
_HISTORY = 'Give (question, answer) pairs of texts, or messages with "role" and "content".'


class LoadedModel:
    """Threads may share one, and take turns."""

    def __init__(self, model: Any, options: ChatOptions) -> None:
        found = find_model(model)
        self.path, self._columns = found.path.absolute(), found.columns
        self._system = options.system
        tools = options.tools or found.tools()
        self._tools, self._how = read_tool_list(tools) if tools else [], options.replying(found)
        self._lock = threading.Lock()
        self._child: Child | None = Child()
        self._child.call(preload, self.path, self._how, doing=f"loading {self.path}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()
            self._child = None

    def ask(self, prompt: str, history: History | None = ()) -> Reply:
        """One reply, after the turns in `history`."""
        return self.stream(prompt, history, None)

    def stream(
        self, prompt: str, history: History | None, show: Callable[[str], None] | None
    ) -> Reply:
        """`ask`, while `show` gets the reply a piece at a time."""
        if not isinstance(prompt, str):
            raise DataError(f"The prompt must be a text, and not {type(prompt).__name__}.")
        chat = self._completed({"messages": [*_messages(history), _turn("user", prompt)]})
        said = self._call(reply_to, chat, show, in_pieces=show is not None)
        if said.trouble:
            raise LlamaError(f"{self.path} cannot reply: {said.trouble}.")
        return Reply.of(said)

    def predict(self, rows: Any) -> list[Reply | None]:
        """A reply for each row, in order. None for one that cannot be asked."""
        chats, mishaps, replies = self._chats(rows), Mishaps(), dict[int, Reply | None]()
        asked = {number: self._completed(chat) for number, chat in enumerate(chats, 1) if chat}
        for number in (number for number, chat in enumerate(chats, 1) if not chat):
            mishaps.failed.add(f"row {number}: it holds no question")
        receive = partial(mishaps.receive, numbers=iter(asked), take=replies.__setitem__)
        self._call(report_replies, list(asked.values()), receive)
        if failure := mishaps.conclude(len(chats), self._how):
            console.warn(failure)
        return [replies.get(number) for number in range(1, len(chats) + 1)]

    def _call(self, function: Callable[..., Any], asked: Any, take: Any, **more: Any) -> Any:
        with self._lock:
            if self._child is None:
                raise CogexpError(f"{self.path} has been closed. Load it again.")
            return self._child.call(
                function, self.path, asked, self._how, doing="replying", on_progress=take, **more
            )

    def _completed(self, chat: Chat) -> Chat:
        messages = chat["messages"]
        if self._system and messages[0]["role"] != "system":
            messages = [_turn("system", self._system), *messages]
        return {"messages": messages, "tools": chat.get("tools") or self._tools}

    def _chats(self, rows: Any) -> list[Chat | None]:
        if isinstance(rows, str | os.PathLike | Mapping) or not isinstance(rows, Iterable):
            raise DataError(
                "predict takes a list of texts or of rows, a DataFrame or a Dataset. For one text "
                "there is ask, and for a file cogexp.predict."
            )
        if not (hasattr(rows, "columns") or hasattr(rows, "features")):
            rows = list(rows)
            if not any(isinstance(row, Mapping | list) for row in rows):
                return [
                    {"messages": [_turn("user", x)]} if isinstance(x, str) and x.strip() else None
                    for x in rows
                ]
        chats: list[Chat | None] = [None] * len(rows)
        with TemporaryDirectory(prefix="cogexp-") as folder:
            path = as_path(rows, Store(Path(folder), quiet=True), "rows")
            cfg = DataConfig(path, columns=self._columns, skip_bad_rows=True)
            for number, chat, _ in Rows(cfg, False).questions(ReadCounts()) if chats else ():
                if number > len(chats):
                    raise DataError("These rows hold other rows. Pass the inner ones.")
                chats[number - 1] = chat
        return chats


def load(model: Any, **options: Any) -> LoadedModel:
    """`model` is a GGUF file, or a run or a sweep for its pick. The options are `cogexp chat`'s."""
    return LoadedModel(model, ChatOptions.of(options))


def ask(model: Any, prompt: str, history: History | None = (), **options: Any) -> Reply:
    """One reply, after the turns in `history`. For more than one, `load` the model."""
    with load(model, **options) as loaded:
        return loaded.ask(prompt, history)


def _turn(role: str, text: str) -> Chat:
    return {"role": role, "content": str(text)}  # as a Reply, it would cost the child an import


def _messages(history: History | None) -> list[Chat]:
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable | None):
        raise DataError(f"history must be a list, and not {type(history).__name__}. {_HISTORY}")
    messages: list[Chat] = []
    for place, item in enumerate(history or (), 1):
        if isinstance(item, list | tuple) and [isinstance(x, str) for x in item] == [True, True]:
            messages += [_turn("user", item[0]), _turn("assistant", item[1])]
        elif not isinstance(item, Mapping):
            raise DataError(f"history, item {place}, is {item!r:.60}. {_HISTORY}")
        elif len(item) == 2 and item.get("role") in _ROLES and isinstance(item.get("content"), str):
            messages.append(_turn(item["role"], item["content"]))  # it may be empty
        else:
            try:
                messages += read_turns([dict(item)], "history")
            except BadRow as error:
                reason = str(error).removeprefix("in turn 1, ")
                raise DataError(f"history, item {place}: {reason}. {_HISTORY}") from error
    return messages
