"""What llama.cpp makes of a file. These functions run in a child process, so no torch here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp.runtime.llama.jobs import Runtime

Ids = list[list[int]]

_ONE_BY_ONE = 4


@dataclass(frozen=True)
class Reading:
    size: int
    ids: Ids  # of each text, with no BOS
    prompt_ids: Ids  # of each prompt, as llama-server would feed it
    added_bos: int | None
    bos_text: str
    eos_text: str
    end_tokens: set[int]
    templates: dict[str, str]  # by name; the usual one is "default"


def try_splittings(
    path: Path, splittings: list[dict[str, Any]], texts: list[str], wanted: Ids
) -> list[Ids]:
    """The texts' ids under each of the settings in turn, up to the first that gives `wanted`."""
    from cogexp.runtime.llama.vocabulary import Vocabulary

    results = []
    for splitting in splittings:
        with Vocabulary(path, overrides=splitting) as vocabulary:
            results.append([vocabulary.tokenize(text) for text in texts])
        if results[-1] == wanted:
            break
    return results


def read_tokenizer(path: Path, texts: list[str], prompts: list[str]) -> Reading:
    from cogexp.runtime.llama.vocabulary import Vocabulary

    key = "tokenizer.chat_template"
    with Vocabulary(path) as vocabulary:

        def text_of(token: int | None) -> str:
            return "" if token is None else vocabulary.piece(token).decode(errors="replace")

        return Reading(
            size=vocabulary.size,
            ids=[vocabulary.tokenize(text) for text in texts],
            prompt_ids=[vocabulary.encode_prompt(prompt) for prompt in prompts],
            added_bos=vocabulary.bos if vocabulary.adds_bos else None,
            bos_text=text_of(vocabulary.bos),
            eos_text=text_of(vocabulary.eos),
            end_tokens=set(vocabulary.end_tokens),
            templates={
                name.removeprefix(key).removeprefix(".") or "default": text
                for name, text in vocabulary.metadata.items()
                if name == key or name.startswith(f"{key}.")
            },
        )


def read_logits(path: Path, ids: list[int], adapter: Path | None = None) -> NDArray[np.float32]:
    from cogexp.runtime.llama.model import Entry, Model

    def cache_in_f32(params: Any) -> None:
        params.type_k = params.type_v = 0

    # llama.cpp at its most exact, so that what differs is the file's doing.
    runtime = Runtime(context=len(ids), gpu_layers=0, flash_attention=False)
    with Model(path, runtime, adjust=cache_in_f32) as model:
        if adapter:
            model.add_adapter(adapter)
        # A prompt and a reply take different arithmetic, so the last tokens go in one by one.
        prompt = max(1, len(ids) - _ONE_BY_ONE)
        rows = [model.logits(ids[:prompt])]
        for at in range(prompt, len(ids)):
            rows.append(model.decode([Entry(ids[at], at, wants_logits=True)]).copy())
    return np.concatenate(rows)
