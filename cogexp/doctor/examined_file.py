"""A file under examination: how experiments are run on it, and those that many checks share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from gguf import TokenType

from cogexp.core.errors import ConfigError, LlamaError
from cogexp.data.bundled import RTS_PROMPT
from cogexp.doctor.findings import Changes, Diagnosis
from cogexp.doctor.reference import Reference
from cogexp.doctor.talk import OPENINGS, ORDERS, QUESTIONS, TEXT, Talk
from cogexp.runtime.chat.amend import REQUEST_ALONE
from cogexp.runtime.chat.renderer import TemplateError
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.child import TimedOut, run_in_child
from cogexp.runtime.llama.header import Array, Header
from cogexp.runtime.llama.jobs import Reply, Runtime, Sampling
from cogexp.runtime.llama.rewrite import write_copy

T = TypeVar("T")

TEMPLATE = "tokenizer.chat_template"
REPLY_TOKENS = 40
# From this size on, a model is expected to know English. Smaller ones are often toys.
_LARGE_PARAMETERS = 100_000_000
_TEMPLATE_SECONDS = 10
_LONGEST_OVERRIDE = 127  # bytes, in llama_model_kv_override
_SPECIAL = (TokenType.CONTROL, TokenType.USER_DEFINED)


@dataclass(frozen=True)
class Settings:
    """`prompt`, `context` and `batch` restate a request that fails in the user's own program."""

    prompt: str | None = None
    context: int | None = None
    batch: int | None = None
    threads: int | None = None
    gpu_layers: int | str = "auto"
    timeout: float | None = None  # seconds for each step; None: 120, and 60 more for each GB


@dataclass(frozen=True)
class Chat:
    """What a chat template makes of the doctor's requests."""

    questions: list[str]
    orders: list[str]
    closing: str  # what follows an answer
    own: str | None  # for Settings.prompt


class StepFailed(Exception):
    """llama.cpp failed on the file as it is, so the examination ends here."""

    def __init__(
        self, error: LlamaError, runtime: Runtime, retry: Callable[[Runtime], Any]
    ) -> None:
        self.error, self.runtime, self.retry = error, runtime, retry


class ExaminedFile:
    def __init__(
        self,
        shards: list[Header],
        settings: Settings,
        diagnosis: Diagnosis,
        scratch: Path,
        reference: Reference | None = None,
    ) -> None:
        self.shards, self.header, self.metadata = shards, shards[0], shards[0].metadata
        self.settings, self.diagnosis, self.scratch = settings, diagnosis, scratch
        self.reference = reference
        self.tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
        self.parameters = sum(shard.parameters for shard in shards)
        self.is_large = self.parameters >= _LARGE_PARAMETERS
        self.is_task_model = REQUEST_ALONE in str(self.metadata.get(TEMPLATE))
        self.timeout = settings.timeout or round(120 + 60e-9 * sum(shard.size for shard in shards))
        self.runtime = Runtime(settings.threads, sequences=8, gpu_layers=settings.gpu_layers)
        self.subject = probe.Subject(self.header.path, self.runtime)

    def observe(self, step: str, outcome: str) -> None:
        self.diagnosis.observations[step] = outcome

    def in_child(self, doing: str, function: Callable[..., T], *args: Any) -> T:
        log = self.diagnosis.log
        log.append(f"--- {doing}")
        return run_in_child(function, *args, doing=doing, timeout=self.timeout, log=log)

    def run(self, doing: str, function: Callable[..., T], *args: Any, **runtime: Any) -> T:
        """An experiment on the file as it is. If llama.cpp fails in it, that is the finding."""

        def retry(other: Runtime) -> T:
            return self.in_child(doing, function, replace(self.subject, runtime=other), *args)

        chosen = replace(self.runtime, **runtime)
        try:
            return retry(chosen)
        except LlamaError as error:
            raise StepFailed(error, chosen, retry) from error

    def attempt(self, doing: str, function: Callable[..., T], *args: Any) -> T | None:
        """An experiment with something changed. None if llama.cpp fails: the change is no cure."""
        try:
            return self.in_child(doing, function, *args)
        except TimedOut:
            raise
        except LlamaError as error:
            self.diagnosis.log.append(str(error))
            return None

    def changed(self, changes: Changes, weights: bool = True) -> probe.Subject:
        """The file with other metadata. Where that takes a copy, it lasts until the next call."""
        if all(map(_can_override, changes.values())):
            return replace(self.subject, overrides=changes)
        path = self.scratch / "changed.gguf"
        write_copy(self.shards, changes, path, weights)
        return replace(self.subject, path=path)

    def ask(self, prompts: Sequence[str], changes: Changes | None = None) -> list[Reply] | None:
        subject = self.changed(changes or {})
        return self.attempt("chatting anew", probe.reply, subject, prompts, Sampling(REPLY_TOKENS))

    def render(self, template: str, facts: probe.Facts) -> Chat | str:
        """The template's prompts, or why it gives none."""
        requests = [("", text) for text in QUESTIONS] + [(RTS_PROMPT, text) for text in ORDERS]
        requests += [("", self.settings.prompt)] if self.settings.prompt else []
        variables = {"bos_token": facts.bos_text, "eos_token": facts.eos_text}
        try:
            prompts, closing = run_in_child(
                probe.render, template, requests, variables, timeout=_TEMPLATE_SECONDS
            )
        except TemplateError as error:
            return f"T{str(error)[1:]}".removesuffix(".")
        except TimedOut:
            return f"The chat template was stopped after {_TEMPLATE_SECONDS} s"
        except LlamaError as error:
            return f"The chat template ends the process that renders it ({error})"
        own = prompts.pop() if self.settings.prompt else None
        return Chat(prompts[: len(QUESTIONS)], prompts[len(QUESTIONS) :], closing, own)

    @cached_property
    def facts(self) -> probe.Facts:
        files = [
            (shard.path, [(t.name, t.type, t.offset, t.size) for t in shard.tensors])
            for shard in self.shards
        ]
        return self.run("loading the file", probe.load, files, context=256)

    @cached_property
    def reading(self) -> probe.Reading:
        return self.run("writing plain text", probe.read, TEXT, OPENINGS, Sampling(20))

    @cached_property
    def rendered(self) -> Chat | str | None:
        """None without a template."""
        template = self.metadata.get(TEMPLATE)
        return self.render(template, self.facts) if isinstance(template, str) and template else None

    @property
    def chat(self) -> Chat | None:
        return self.rendered if isinstance(self.rendered, Chat) else None

    @cached_property
    def replies(self) -> list[Reply]:
        """To QUESTIONS, through the file's own template."""
        if self.chat is None:
            return []
        return self.run("chatting", probe.reply, self.chat.questions, Sampling(REPLY_TOKENS))

    @property
    def talk(self) -> Talk | None:
        return Talk(self.chat.questions, self.replies) if self.chat else None

    @cached_property
    def tokens(self) -> list[str]:
        return array(self.header, "tokenizer.ggml.tokens")

    @cached_property
    def token_types(self) -> list[int]:
        return array(self.header, "tokenizer.ggml.token_type")

    @cached_property
    def special(self) -> dict[str, int]:
        """The ids of the tokens that stand for no text, by their spelling."""
        pairs = enumerate(zip(self.tokens, self.token_types, strict=False))
        found = {text: token for token, (text, kind) in pairs if kind in _SPECIAL}
        return found | {text: token for token, text in self.facts.ends.items() if is_tag(text)}

    @cached_property
    def sound_shards(self) -> list[Header]:
        """The reference's headers, if there is a reference in GGUF and it is this model."""
        shards = (self.reference.shards if self.reference else None) or []
        theirs = [tensor for shard in shards for tensor in shard.tensors]
        ours = {(tensor.name, tensor.shape) for tensor in self.tensors.values()}
        shared = sum((tensor.name, tensor.shape) in ours for tensor in theirs)
        return shards if 2 * shared > min(len(theirs), len(ours)) else []

    @property
    def sound_header(self) -> Header | None:
        return self.sound_shards[0] if self.sound_shards else None

    @property
    def sound(self) -> probe.Subject:
        assert self.sound_header is not None
        return replace(self.subject, path=self.sound_header.path)

    @cached_property
    def sound_facts(self) -> probe.Facts:
        try:
            return self.in_child("loading the reference", probe.load, self.sound)
        except TimedOut:
            raise
        except LlamaError as error:
            raise ConfigError(f"The reference does not load. {error}") from error

    @cached_property
    def divergence(self) -> probe.Divergence:
        return self.run("comparing it with the reference", probe.diverge, self.sound, TEXT)


def array(header: Header, key: str) -> list[Any]:
    value = header.metadata.get(key)
    return value.read() if isinstance(value, Array) else []


def is_tag(text: str) -> bool:
    return bool(re.fullmatch(r"_?[<\[].{1,60}[>\]\[]", text))


def _can_override(value: Any) -> bool:
    if isinstance(value, str):
        return len(value.encode()) <= _LONGEST_OVERRIDE
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)
