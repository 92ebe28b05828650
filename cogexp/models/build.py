"""From the `model` group to a model, loaded or built, and a note of where it comes from."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cogexp.core.config import targets
from cogexp.core.config.training import ModelConfig
from cogexp.core.errors import ModelError, first_line
from cogexp.core.results import RESULT_FILE, Origin, read_result
from cogexp.core.store import Store
from cogexp.models.loading import dequantized, load_model, with_adapter_merged
from cogexp.models.source import ModelSource, locate
from cogexp.models.tokenizer import load_tokenizer, train_tokenizer
from cogexp.runtime.chat.probe import render, say

_TOKENIZER_VERSION = 1


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to make the untrained model, the same each time."""

    cfg: ModelConfig
    source: ModelSource | None
    tokenizer: Any
    seed: int

    @property
    def is_as_published(self) -> bool:
        """Whether the source folder already holds this very model."""
        return self.cfg.is_pretrained and not (self.cfg.config or self.cfg.resize_embeddings)

    def inputs(self) -> dict[str, Any]:
        """For fingerprints. The files' content stands in for the names they go by."""
        keys = asdict(self.cfg) | {"name": None, "revision": None, "tokenizer": None}
        return {
            "keys": {name: value for name, value in keys.items() if not name.startswith("lora_")},
            "files": self.source.key if self.source else None,
            "code": targets.source_key({**self.cfg.arguments, targets.TARGET: self.cfg._target_}),
            "seed": None if self.is_as_published else self.seed,
        }

    def transformers_config(self) -> Any:
        """None for a user's own module."""
        from transformers import CONFIG_MAPPING, AutoConfig

        if self.cfg._target_:
            return None
        values = dict(self.cfg.config)
        try:
            if self.source:
                valid = AutoConfig.from_pretrained(self.source.folder).to_dict()
                targets.refuse_unknown("model.config", values, valid)
                return AutoConfig.from_pretrained(self.source.folder, **values)
            kind = values.pop("model_type")
            if kind not in CONFIG_MAPPING:
                raise ValueError(f"transformers has no model type {kind}")
            schema = CONFIG_MAPPING[kind]
            valid = [*schema().to_dict(), *schema.attribute_map]
            targets.refuse_unknown("model.config", values, valid)
            return schema(**self._vocabulary() | values)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ModelError(
                f"Model {self.cfg.name or 'model.config'}: no usable config: {first_line(error)}"
            ) from error

    def longest_input(self) -> int | None:
        """In tokens. None where the config does not say."""
        config = self.transformers_config()
        return config and getattr(config.get_text_config(), "max_position_embeddings", None)

    def build(
        self, dtype: torch.dtype | None = torch.float32, quantized_on: Any = None
    ) -> nn.Module:
        """`quantized_on` is the device that takes the weights in 4 bits, for QLoRA.

        Without a `dtype`, the weights stay as they are stored, in their mapped file.
        """
        from transformers import AutoModelForCausalLM

        torch.manual_seed(self.seed)
        if self.cfg._target_:
            return self._own_module(self.cfg._target_)
        if self.source is None:
            return AutoModelForCausalLM.from_config(
                self.transformers_config(), dtype=dtype or torch.float32
            )
        model = load_model(self.source.folder, dtype, self.transformers_config(), quantized_on)
        rows = model.get_input_embeddings().num_embeddings
        if self.cfg.resize_embeddings and len(self.tokenizer) > rows:
            model.resize_token_embeddings(len(self.tokenizer))
        return model

    def _vocabulary(self) -> dict[str, Any]:
        return {
            "vocab_size": len(self.tokenizer),
            "bos_token_id": self.tokenizer.bos_token_id,
            "eos_token_id": self.tokenizer.eos_token_id,
            "pad_token_id": None,
        }

    def _own_module(self, target: str) -> nn.Module:
        arguments = dict(self.cfg.arguments)
        if "vocab_size" in inspect.signature(targets.load("model", target)).parameters:
            arguments.setdefault("vocab_size", len(self.tokenizer))
        model = targets.build("model", target, arguments)
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"model._target_={target} gave a {type(model).__name__}, not a torch.nn.Module."
            )
        return model


def plan_model(
    cfg: ModelConfig, seed: int, texts: Callable[[], tuple[Iterable[str], str]], store: Store
) -> Blueprint:
    """Fetch the model's files and get its tokenizer. `texts` gives a new one's text, and a key."""
    source = locate(cfg.name, cfg.revision, weights=cfg.is_pretrained) if cfg.name else None
    if source and cfg.is_pretrained:
        source = with_adapter_merged(source, store)
    if size := cfg.new_tokenizer_size:
        lines, key = texts()
        folder = store.get(
            "tokenizer",
            {"version": _TOKENIZER_VERSION, "text": key, "size": size},
            lambda folder: train_tokenizer(lines, size).save_pretrained(folder),
            "the tokenizer",
        ).path
    elif cfg.tokenizer:
        folder = locate(cfg.tokenizer, weights=False).tokenizer_folder
    else:
        assert source is not None  # the config is refused otherwise
        folder = source.tokenizer_folder
    if source and cfg.load_in_4bit:
        source = dequantized(source, store)
    return Blueprint(cfg, source, load_tokenizer(folder), seed)


def origin_of(blueprint: Blueprint, is_chat: bool) -> Origin:
    origin, name = Origin(), blueprint.cfg.name
    if name and blueprint.cfg.is_pretrained:
        source = locate(name, blueprint.cfg.revision, weights=False)
        folder = (source.base or source).folder
        if (folder.parent / RESULT_FILE).exists():  # an earlier run's model
            origin = read_result(folder.parent).origin
        else:
            origin.license = _license_in(folder / "README.md")
            origin.base = None if Path(name).expanduser().exists() else name
    chat = [say("user", "{prompt}")]
    origin.prompt = render(blueprint.tokenizer, chat) if is_chat else None
    return origin


def _license_in(card: Path) -> str | None:
    """A line of the card's front matter."""
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    front = text.split("---")[1] if text.startswith("---") else ""
    found = re.search(r"^license:\s*(?:-\s*)?['\"]?([\w.+-]+)", front, re.MULTILINE)
    return found[1] if found else None
