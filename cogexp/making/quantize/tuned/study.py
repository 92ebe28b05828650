"""What all the tuned files of one model share: its calibration text, and what that shows."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache

from cogexp.core import console
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import CogexpError
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Example, Split
from cogexp.making.quantize.calibration import shuffled_examples
from cogexp.making.quantize.tuned import sizing
from cogexp.making.quantize.tuned.gradients import save_sensitivity
from cogexp.making.quantize.tuned.network import HEAD, Network
from cogexp.making.quantize.tuned.tuner import Tuner
from cogexp.models.compute import packing
from cogexp.models.compute.attention import attend
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import keep_freed_memory, release_memory
from cogexp.models.compute.layers import lean_forwards, swapped
from cogexp.models.compute.packing import Pack
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.chat.renderer import added_bos
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.header import Header, read_header

_TEXT_VERSION = 2
_ROW_TOKENS, _SIDE_BY_SIDE = 128, 128
_PACK_TOKENS = 1024
_ROWS_FILE, _ONE_TOKEN = "rows.json", "cogexp_one_token"

VERSION = 3
_OWN_SHARE = 2 / 3  # at most: the rest is general text, which keeps the model sound elsewhere
_BACKWARD_SHARE = 1 / 6  # of the tokens: a backward pass costs as much as tuning a level
_HARMS_FILE = "harms.json"


def own_examples(split: Split | None, tokens: int, header: Header) -> list[Example]:
    """About `tokens` tokens from all over `split`. A prefix that they share counts once."""
    examples: list[Example] = []
    recent: deque[np.ndarray] = deque(maxlen=8)
    left = tokens
    for example in shuffled_examples(split, header):
        if not example.trained.any():
            continue
        ids = packing.inputs(example)
        left -= len(ids) - max((packing.shared_length(ids, old) for old in recent), default=0)
        examples.append(example)
        recent.append(ids)
        if left <= 0:
            break
    return examples


def own_packs(split: Split | None, tokens: int, header: Header) -> list[packing.Pack]:
    kept, left = [], tokens
    for pack in shuffled(packs_of(own_examples(split, tokens, header), tokens)):
        if left > 0:
            kept.append(pack)
            left -= len(pack.ids)
    return kept


def packs_of(examples: Sequence[Example], tokens: int) -> list[packing.Pack]:
    # A small sample still needs several packs, to be halved.
    return [
        packing.pack(group) for group in packing.split(examples, min(_PACK_TOKENS, tokens // 8))
    ]


def shuffled(packs: list[packing.Pack]) -> list[packing.Pack]:
    return [packs[index] for index in np.random.RandomState(0).permutation(len(packs))]


def general_text(
    model: Path, key: str, tokens: int, hardware: Hardware, store: Store
) -> list[Example]:
    """What the model writes when it is given a random token to go on from."""

    def make(folder: Path) -> None:
        write_json(folder / _ROWS_FILE, _sampled(model, tokens, hardware))

    inputs = {"version": _TEXT_VERSION, "reference": key, "tokens": tokens}
    entry = store.get("general_text", inputs, make, "the general text to tune on", _ROWS_FILE)
    rows = read_json(entry.path / _ROWS_FILE)
    return [Example(np.array(row, np.int32), np.arange(len(row)) > 0) for row in rows]


@torch.no_grad()
def _sampled(folder: Path, tokens: int, hardware: Hardware) -> list[list[int]]:
    """Rows side by side. One that meets an end token goes on, as packed text does in training."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=hardware.dtype, attn_implementation=_ONE_TOKEN
    )
    model.to(hardware.device)
    bos = added_bos(load_tokenizer(folder))
    length = min(_ROW_TOKENS, model.config.max_position_embeddings - 2)
    random, count, rows = torch.Generator().manual_seed(0), -(-tokens // length), []
    firsts = torch.randint(model.config.vocab_size, (count, 1), generator=random)
    lean = lean_forwards(model, hardware.device)
    # transformers is renaming this argument, and a model ignores one that it does not know.
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    cache_name = "cache" if is_renamed else "past_key_values"
    with swapped(lean), console.progress("Writing general text", count * length, "token") as bar:
        for ids in firsts.split(_SIDE_BY_SIDE):
            ids = ids if bos is None else torch.nn.functional.pad(ids, (1, 0), value=bos)
            cache = DynamicCache(config=model.config)
            for at in range(ids.shape[1] - 1 + length):
                newest = ids[:, at, None].to(hardware.device)
                output = model(newest, use_cache=True, **{cache_name: cache})
                if at + 1 < ids.shape[1]:
                    continue
                mass = output.logits[:, -1].float().softmax(-1).cumsum(-1)
                drawn = torch.rand(len(ids), 1, generator=random).to(mass) * mass[:, -1:]
                newest = torch.searchsorted(mass, drawn).clamp_(max=mass.shape[1] - 1)
                ids = torch.cat([ids, newest.cpu()], 1)
                bar.update(len(ids))
            rows += ids.tolist()
    return rows


def _one_token_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The heads that share a key head are taken as its queries, so that no key is repeated."""
    folded = query.reshape(*key.shape[:2], -1, query.shape[-1])
    mixed = attend(folded, key, value, scale=scaling)
    return mixed.reshape(len(query), 1, query.shape[1], -1), None


AttentionInterface.register(_ONE_TOKEN, _one_token_attention)


class Study:
    def __init__(
        self,
        reference: GgufFile,
        model: Path,
        cfg: QuantizingConfig,
        calibration: Split | None,
        store: Store,
        hardware: Hardware,
        one_task: bool = False,
    ) -> None:
        self._one_task, self.calibration = one_task, calibration
        self.reference, self.model, self.cfg, self.store = reference, model, cfg, store
        # MPS has neither fp64 nor the factorizations.
        device = hardware.device if hardware.device.type == "cuda" else torch.device("cpu")
        is_bf16 = hardware.precision == "bf16" and device == hardware.device  # fp16 would overflow
        self.hardware = Hardware(device, "bf16" if is_bf16 else "fp32")
        self.header = read_header(reference.path)
        self._own_tokens = round(cfg.tuning_tokens * _OWN_SHARE)
        self._own = own_packs(calibration, self._own_tokens, self.header)
        own = [[part.tolist() for part in vars(pack).values()] for pack in self._own]
        self.inputs = {
            "tuning": [VERSION, _TEXT_VERSION],
            "reference": reference.key,
            "sample": fingerprint(own),
            "tokens": [cfg.tuning_tokens, one_task],
            "precision": self.hardware.precision,
        }

    def tune(self, path: Path, work: Path) -> None:
        """Give better values to the matrices of a file that was quantized from the reference."""
        packs = self._packs()
        sensitivity = self._measured("sensitivity", save_sensitivity, packs)
        # bf16 would round the weights about as much again as Q8_0 does.
        with self._network(exact=path.stem == "Q8_0") as network:
            Tuner(network, [network.batch(pack) for pack in packs], sensitivity, path, work).run()
        total, own = (sum(len(pack.ids) for pack in part) for part in (packs, self._own))
        console.say(
            f"Tuned {path.stem} on {own:,} calibration tokens and {total - own:,} of general text."
        )

    def types_for(self, size: int) -> dict[str, str]:
        def save(network: Network, batches: list, folder: Path) -> None:
            write_json(folder / _HARMS_FILE, sizing.measure_harms(network, batches))

        harms = read_json(self._measured("harms", save, self._packs()) / _HARMS_FILE)
        return sizing.choose_types(harms, self.header, size)

    def general_text(self) -> list[Example]:
        if self._one_task and len(self._own) > 1:
            return []
        own = min(sum(len(pack.ids) for pack in self._own), self._own_tokens)
        tokens = self.cfg.tuning_tokens - own
        return general_text(self.model, self.reference.key, tokens, self.hardware, self.store)

    def own_rows(self) -> int:
        """How many of the shuffled calibration rows the tuner is given."""
        return len(own_examples(self.calibration, self._own_tokens, self.header))

    def _packs(self) -> list[Pack]:
        general = packs_of(self.general_text(), self.cfg.tuning_tokens)
        return shuffled([*self._own, *general])

    def _measured(
        self, stage: str, save: Callable[[Network, list, Path], None], packs: list[Pack]
    ) -> Path:
        def make(folder: Path) -> None:
            counts = np.cumsum([len(pack.ids) for pack in packs])
            sample = packs[: np.searchsorted(counts, _BACKWARD_SHARE * counts[-1]) + 1]
            with self._network() as network:
                save(network, [network.batch(pack) for pack in sample], folder)

        return self.store.get(stage, self.inputs, make, f"the matrices' {stage}").path

    @contextmanager
    def _network(self, exact: bool = False) -> Iterator[Network]:
        tied = all(tensor.name != HEAD for tensor in self.header.tensors)
        keep_freed_memory()
        try:
            hardware = replace(self.hardware, precision="fp32") if exact else self.hardware
            network = Network(self.model, hardware, tied)
            with torch.no_grad(), network.lean_rotary():
                yield network
        except torch.OutOfMemoryError as error:
            raise CogexpError(
                f"Tuning ran out of memory on {self.hardware.device}. Lower "
                "gguf_eval.tuning_tokens, "
                "or pass trainer.device=cpu."
            ) from error
        finally:
            release_memory()
