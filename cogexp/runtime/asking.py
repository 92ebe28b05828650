"""The one way to ask a GGUF file: with its own template and tokenizer, as a server would."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, count, cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cogexp.core import console
from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal, encode
from cogexp.runtime.llama.child import Child, report, run_in_child
from cogexp.runtime.llama.files import trained_context, weigh
from cogexp.runtime.llama.jobs import (
    Job,
    Reply,
    Runtime,
    Sampling,
    batched_runtime,
    default_threads,
    llama_backends,
)

if TYPE_CHECKING:
    from cogexp.runtime.llama.model import Model
    from cogexp.runtime.llama.vocabulary import Vocabulary

Chat = dict[str, Any]  # its "messages", and perhaps "tools"

TOO_LONG, REFUSED = "too_long", "template_refusal"
_CHATS_AT_ONCE = 512
_FIRST_CONTEXT = 2048
_TINY_BYTES = 4_000_000
# From 64 tokens on, llama.cpp's attention works in tiles, which cover other prompts' tokens too.
_SPARSE_BATCH = 63
_MOST_LANES = 4


@dataclass(frozen=True)
class Replying:
    max_tokens: int = 512
    grammar: str | None = None
    threads: int | None = None
    gpu_layers: int | str = "auto"
    thinking: bool = True  # False asks a template to leave it out
    sampling: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class Prompt:
    """A chat as the tokens that a model is given."""

    ids: list[int] = field(default_factory=list)
    room: int = 0  # for the reply
    trouble: str | None = None  # why the model cannot be asked
    cause: str | None = None  # the kind of trouble, by which it is counted

    def job(self, max_tokens: int, **options: Any) -> Job | None:
        if self.trouble:
            return None
        limit = min(max_tokens, self.room)
        return Job(self.ids, prompt_length=len(self.ids), max_tokens=limit, **options)


@dataclass(frozen=True)
class Said:
    text: str
    ended: bool = True
    trouble: str | None = None  # why there is no reply
    confidence: float | None = None  # the probability of the whole reply

    @classmethod
    def of(cls, prompt: Prompt, reply: Reply | None) -> Self:
        if reply is None or reply.stop == "invalid":
            return cls("", False, prompt.trouble or "the model's logits are not numbers")
        return cls(reply.text, reply.stop == "end", None, reply.probability)


class FileTokenizer:
    """As much of a transformers tokenizer as rendering needs. Child only."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._tokenize = lru_cache(8)(vocabulary.tokenize)  # `encode` probes for a BOS each time
        usual, for_tools = vocabulary.chat_template(), vocabulary.chat_template("tool_use")
        self.chat_template: Any = (
            {"default": usual or for_tools, "tool_use": for_tools} if for_tools else usual
        )
        tokens = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        self.special_tokens_map = {
            name: vocabulary.detokenize([token])
            for name, token in tokens.items()
            if token is not None
        }
        self.eos_token = self.special_tokens_map.get("eos_token")

    def get_chat_template(self, tools: Any = None) -> str | None:
        own = self.chat_template
        return own["tool_use" if tools else "default"] if isinstance(own, dict) else own

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenize(text, add_special_tokens))


def renderer_for(tokenizer: Any, thinking: bool) -> Renderer:
    return Renderer(tokenizer, {} if thinking else {"enable_thinking": False})


def prompt_for(chat: Chat, tokenizer: Any, context: int, thinking: bool = True) -> Prompt:
    """`context` is the most tokens that the model can hold."""
    messages = chat["messages"]
    if not tokenizer.chat_template:  # a model of plain text goes on from the words
        text = "\n".join(turn["content"] for turn in messages)
    else:
        try:
            text = renderer_for(tokenizer, thinking)(messages, chat.get("tools"), prompt=True)
        except TemplateRefusal as error:
            return Prompt(trouble=str(error), cause=REFUSED)
    if not (ids := encode(tokenizer, text)):
        return Prompt(trouble="the prompt has no tokens", cause=REFUSED)
    if len(ids) >= context:
        trouble = f"the prompt has {len(ids):,} tokens, and the context holds {context:,}"
        return Prompt(trouble=trouble, cause=TOO_LONG)
    return Prompt(ids, context - len(ids))


def asking(record: Chat) -> Chat:
    """A row that has its answer is asked without it."""
    messages = record["messages"]
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return record | {"messages": messages}


class Replier:
    """A file that stays loaded. Child only."""

    def __init__(self, path: Path, how: Replying) -> None:
        from cogexp.runtime.llama.vocabulary import Vocabulary

        self._path, self._how, self._longest = path, how, trained_context(path)
        self._tokenizer = FileTokenizer(Vocabulary(path))
        self._is_tiny = weigh(path).bytes < _TINY_BYTES and llama_backends() == ["cpu"]
        self._model: Model | None = None
        self._streams = count()

    def reply(self, chat: Chat, watch: Callable[[str, int], bool] | None = None) -> Said:
        """`watch` sees the reply grow, as `Job.is_over` does."""
        from cogexp.runtime.llama.generation import reply_alone

        prompt = self._prompt(chat)
        job = prompt.job(self._how.max_tokens, grammar=self._how.grammar, is_over=watch)
        if job is None:
            return Said.of(prompt, None)
        model = self.load([job])
        return Said.of(prompt, reply_alone(model, job, self._how.sampling, next(self._streams)))

    def replies(self, chats: Iterable[Chat]) -> Iterator[list[Said]]:
        """In the chats' order, in lists, as they become known."""
        waiting = iter(chats)
        chunks = iter(lambda: list(islice(waiting, _CHATS_AT_ONCE)), [])
        if not self._lanes:
            yield from chain.from_iterable(map(self.in_order, chunks))
            return
        with ThreadPoolExecutor(len(self._lanes)) as pool:
            running: deque[Future[list[Said]]] = deque()
            for lane, chunk in zip(cycle(self._lanes), chunks):
                done = running.popleft().result() if len(running) == len(self._lanes) else None
                running.append(pool.submit(lane, chunk))
                if done:
                    yield done
            yield from (future.result() for future in running)

    @cached_property
    def _lanes(self) -> list[Callable[[Sequence[Chat]], list[Said]]]:
        """Copies of a tiny model, with a core each: its products are too small to share out.

        All but the first are in processes, which start when they first get chats.
        """
        if not self._is_tiny:
            return []
        cores = min(self._how.threads or default_threads(), _MOST_LANES)
        lane = partial(_all_replies, self._path, replace(self._how, threads=1))
        return [lane, *(partial(Child().call, lane, doing="replying") for _ in range(cores - 1))]

    def in_order(self, chats: Sequence[Chat]) -> Iterator[list[Said]]:
        """`replies`, for chats that are asked together."""
        prompts, done, given = list(map(self._prompt, chats)), {}, 0
        for at, reply in self._side_by_side(prompts):
            done[at], first = Said.of(prompts[at], reply), given
            while given in done:
                given += 1
            if given > first:
                yield [done.pop(place) for place in range(first, given)]

    def load(self, jobs: Sequence[Job] = ()) -> "Model":
        """Anew only if these jobs need more room than there is."""
        from cogexp.runtime.llama.model import Model

        least = min(_FIRST_CONTEXT, self._longest)
        needed = Runtime(self._how.threads, least, gpu_layers=self._how.gpu_layers)
        needed = batched_runtime(needed, jobs) if jobs else needed
        if self._is_tiny and sum(job.given for job in jobs) < _SPARSE_BATCH * len(jobs):
            needed = replace(needed, batch=_SPARSE_BATCH)
        if self._model:
            had = self._model.runtime
            if had.context >= needed.context and had.sequences >= needed.sequences:
                return self._model
            # A chat grows with each turn, and is not to cost a loading each time.
            least = had.context if had.context >= needed.context else had.context * 3 // 2
            needed = replace(needed, sequences=max(needed.sequences, had.sequences))
            self._model.close()
            self._model = None
        self._model = Model(self._path, replace(needed, context=max(needed.context, least)))
        return self._model

    def _prompt(self, chat: Chat) -> Prompt:
        return prompt_for(chat, self._tokenizer, self._longest, self._how.thinking)

    def _side_by_side(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Reply | None]]:
        from cogexp.runtime.llama.generation import run_jobs

        how, places, jobs = self._how, [], []
        for at, prompt in enumerate(prompts):
            if job := prompt.job(how.max_tokens, grammar=how.grammar):
                places.append(at)
                jobs.append(job)
            else:
                yield at, None
        if jobs:
            ended = run_jobs(self.load(jobs), jobs, how.sampling)
            yield from ((places[index], reply) for index, reply in ended)


def _all_replies(path: Path, how: Replying, chats: Sequence[Chat]) -> list[Said]:
    return list(chain.from_iterable(replier(path, how).in_order(chats)))


def reply_to_all(path: Path, chats: Sequence[Chat], how: Replying, title: str | None) -> list[Said]:
    """Without a `title` it shows no progress."""
    said: list[Said] = []
    with console.progress(title or "", len(chats), "reply", hidden=not title) as bar:

        def take(batch: list[Said]) -> None:
            said.extend(batch)
            bar.update(len(batch))

        run_in_child(report_replies, path, chats, how, doing="replying", on_progress=take)
    return said


def report_replies(path: Path, chats: Iterable[Chat], how: Replying) -> None:
    """In a child: reports the replies in the chats' order, in lists, as they become known."""
    for batch in replier(path, how).replies(chats):
        report(batch)


@cache
def replier(path: Path, how: Replying) -> Replier:
    """In a child, which keeps it from one call to the next."""
    return Replier(path, how)


def reply_to(path: Path, chat: Chat, how: Replying, in_pieces: bool = False) -> Said:
    """In a child. With `in_pieces`, it reports the reply's text as that grows."""
    shown = 0

    def watch(text: str, _: int) -> bool:
        nonlocal shown
        whole = text.rstrip("\ufffd")  # a character may take several tokens
        report(whole[shown:])
        shown = len(whole)
        return False

    return replier(path, how).reply(chat, watch if in_pieces else None)


def preload(path: Path, how: Replying) -> None:
    """In a child."""
    replier(path, how).load()
