"""The doctor's experiments. Each function here is meant for `run_in_child`.

They only measure: what a measurement means is decided in cogexp/doctor/.
"""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cogexp.runtime.llama.jobs import Reply, Runtime, Sampling

if TYPE_CHECKING:
    from cogexp.runtime.llama.model import Model

Place = tuple[str, int, int, int]  # a tensor's name, type, offset and size
NO_ROOM = "no room"  # a Reply's `stop`, where the prompt alone fills the context

_TEMPLATE_BYTES = 1 << 29
_TEMPLATE_CHARACTERS = 20_000
_ANSWER = "Good morning to you"


@dataclass(frozen=True)
class Subject:
    """A file, and how llama.cpp is to open it."""

    path: Path
    runtime: Runtime
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Facts:
    """What llama.cpp made of the metadata, which is not always what that says."""

    vocabulary: int
    context: int
    bos: int | None
    eos: int | None
    bos_text: str
    eos_text: str
    adds_bos: bool
    ends: dict[int, str]  # every token at which generation stops
    not_finite: list[str]


@dataclass(frozen=True)
class Reading:
    loss: float  # nats a token; NaN if the logits were not numbers
    bits_per_byte: float  # comparable between vocabularies
    continuations: list[Reply]


@dataclass(frozen=True)
class Divergence:
    kld: float  # KL(reference ‖ file), in nats a token
    top1_agreement: float


def _open(subject: Subject) -> "Model":
    from cogexp.runtime.llama.model import Model

    return Model(subject.path, subject.runtime, subject.overrides)


def load(subject: Subject, files: Sequence[tuple[Path, Sequence[Place]]] = ()) -> Facts:
    """The tensors listed in `files` are also searched for NaN and infinity."""
    with _open(subject) as model:
        return Facts(
            vocabulary=model.size,
            context=model.trained_context,
            bos=model.bos,
            eos=model.eos,
            bos_text="" if model.bos is None else model.detokenize([model.bos]),
            eos_text="" if model.eos is None else model.detokenize([model.eos]),
            adds_bos=model.adds_bos,
            ends={token: model.detokenize([token]) for token in model.end_tokens},
            not_finite=[name for file in files for name in _not_finite(*file)],
        )


def _not_finite(path: Path, tensors: Sequence[Place]) -> list[str]:
    """ggml's own check, which knows where each type keeps its scales."""
    from cogexp.runtime.llama.library import lib

    check = lib.llama_cpp._lib.ggml_validate_row_data  # the bindings do not declare it
    check.argtypes, check.restype = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t], ctypes.c_bool
    data = np.memmap(path, np.uint8, "r")
    start = data.ctypes.data
    return [name for name, kind, offset, size in tensors if not check(kind, start + offset, size)]


def split(subject: Subject, texts: Sequence[str]) -> list[list[tuple[int, str]]]:
    """Each text's tokens, as ids with their pieces."""
    from cogexp.runtime.llama.vocabulary import Vocabulary

    with Vocabulary(subject.path, subject.overrides) as vocabulary:
        return [
            [(token, vocabulary.detokenize([token])) for token in vocabulary.tokenize(text)]
            for text in texts
        ]


def read(subject: Subject, text: str, openings: Sequence[str], sampling: Sampling) -> Reading:
    """The loss on `text`, and how the model goes on from each of `openings`."""
    from cogexp.runtime.llama.generation import generate

    with _open(subject) as model:
        ids = _fitting(model, text)
        losses = -_log_softmax(model.logits(ids[:-1]))[np.arange(len(ids) - 1), ids[1:]]
        length = sum(len(model.piece(token)) for token in ids[1:])
        prompts = [_fitting(model, opening) for opening in openings]
        return Reading(
            loss=float(losses.mean()),
            bits_per_byte=float(losses.sum() / np.log(2) / max(length, 1)),
            continuations=generate(model, prompts, sampling),
        )


def hold(subject: Subject, text: str, reply_tokens: int) -> int:
    """Decode a prompt and a reply's worth of tokens, heedless of the context, as clients do.

    Gives the number of tokens. The failure, where there is one, is llama_decode's own.
    """
    with _open(subject) as model:
        ids = model.encode_prompt(text)
        ids += ids[-1:] * reply_tokens
        model.feed(ids)
        return len(ids)


def reply(
    subject: Subject,
    prompts: Sequence[str],
    sampling: Sampling,
    grammar: str | None = None,
    second_bos: bool = False,
) -> list[Reply]:
    """`second_bos` tokenizes as those clients do that add a BOS whatever the prompt holds."""
    from cogexp.runtime.llama.generation import generate

    with _open(subject) as model:
        ids = [_as_served(model, prompt, second_bos) for prompt in prompts]
        room = min(model.trained_context, model.context_size)
        fitting = [prompt for prompt in ids if 0 < len(prompt) < room]
        replies = iter(generate(model, fitting, sampling, [grammar] * len(fitting)))
        return [next(replies) if prompt in fitting else Reply(stop=NO_ROOM) for prompt in ids]


def diverge(subject: Subject, reference: Subject, text: str) -> Divergence:
    """How far the subject's predictions lie from the reference's, on the reference's tokens."""
    with _open(reference) as model:
        ids = _fitting(model, text)
        expected = _log_softmax(model.logits(ids))
    with _open(subject) as model:
        found = _log_softmax(model.logits(ids[: max(model.trained_context, 1)]))
    # A vocabulary may be padded.
    rows, width = len(found), min(expected.shape[1], found.shape[1])
    ours, theirs = found[:, :width], expected[:rows, :width]
    kld = float((np.exp(theirs) * (theirs - ours)).sum(axis=1).mean())
    agreement = float((ours.argmax(axis=1) == theirs.argmax(axis=1)).mean())
    return Divergence(max(kld, 0.0) if np.isfinite(kld) else np.inf, agreement)


def render(
    template: str, requests: Sequence[tuple[str, str]], variables: Mapping[str, str]
) -> tuple[list[str], str]:
    """A stranger's template at work: a prompt for each (system, user), and what ends an answer."""
    import resource

    import psutil

    from cogexp.runtime.chat.renderer import TemplateError, render_chat

    # The sandbox would let one expression fill the memory.
    limit = psutil.Process().memory_info().vms + _TEMPLATE_BYTES
    with suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be set
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    def write(opened: bool, **turns: str) -> str:
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        text = render_chat(template, messages, None, opened, **variables)
        if len(text) > _TEMPLATE_CHARACTERS + sum(map(len, turns.values())):
            raise TemplateError(f"The chat template writes {len(text):,} characters for one turn.")
        return text

    def prompt(system: str, user: str) -> str:
        if system:
            with suppress(TemplateError):  # some formats have no system turn
                if system in (text := write(True, system=system, user=user)):
                    return text
        return write(True, user=f"{system}\n\n{user}" if system else user)

    prompts = [prompt(*request) for request in requests]
    _, found, closing = write(False, user="Hello", assistant=_ANSWER).rpartition(_ANSWER)
    return prompts, closing if found else ""


def _as_served(model: "Model", prompt: str, second_bos: bool) -> list[int]:
    """As llama-server: a template's leading BOS gives way to the one that the vocabulary adds."""
    ids = model.tokenize(prompt, add_special=True)
    if model.adds_bos and not second_bos and ids[:2] == [model.bos] * 2:
        return ids[1:]
    return ids


def _fitting(model: "Model", text: str) -> list[int]:
    """Past its trained length, a model with learned positions would abort."""
    return model.encode_prompt(text)[: max(min(model.trained_context, model.context_size), 2)]


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # logits that are not numbers are a result here
        shifted = logits - logits.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
