"""What all the tuned files of one model share: its calibration tokens, and its sensitivity."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cogexp import console
from cogexp.compute.device import Hardware
from cogexp.compute.heap import keep_freed_memory, release_memory
from cogexp.compute.packing import Pack
from cogexp.config.quantizing import QuantizingConfig
from cogexp.data.examples import Example, Split
from cogexp.errors import CogexpError
from cogexp.files import read_json, write_json
from cogexp.llama.files import GgufFile
from cogexp.llama.header import read_header
from cogexp.quantize.tuned import sizing, text
from cogexp.quantize.tuned.gradients import save_sensitivity
from cogexp.quantize.tuned.network import HEAD, Network
from cogexp.quantize.tuned.tuner import Tuner
from cogexp.store import Store, fingerprint

VERSION = 2
_OWN_SHARE = 2 / 3  # at most: the rest is general text, which keeps the model sound elsewhere
_BACKWARD_SHARE = 1 / 6  # of the tokens: a backward pass costs as much as tuning a level
_HARMS_FILE = "harms.json"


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
        self._one_task, self._calibration = one_task, calibration
        self.reference, self.model, self.cfg, self.store = reference, model, cfg, store
        # MPS has neither fp64 nor the factorizations.
        device = hardware.device if hardware.device.type == "cuda" else torch.device("cpu")
        is_bf16 = hardware.precision == "bf16" and device == hardware.device  # fp16 would overflow
        self.hardware = Hardware(device, "bf16" if is_bf16 else "fp32")
        self.header = read_header(reference.path)
        self._own_tokens = round(cfg.tuning_tokens * _OWN_SHARE)
        self._own = text.own_packs(calibration, self._own_tokens, self.header)
        own = [[part.tolist() for part in vars(pack).values()] for pack in self._own]
        self.inputs = {
            "tuning": [VERSION, text.VERSION],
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
        return text.general_text(self.model, self.reference.key, tokens, self.hardware, self.store)

    def own_rows(self) -> int:
        """How many of the shuffled calibration rows the tuner is given."""
        return len(text.own_examples(self._calibration, self._own_tokens, self.header))

    def _packs(self) -> list[Pack]:
        general = text.packs_of(self.general_text(), self.cfg.tuning_tokens)
        return text.shuffled([*self._own, *general])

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
