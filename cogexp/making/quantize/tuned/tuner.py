"""Rounding a model's matrices in the order in which it runs them.

Two copies of the calibration data go through it: one through the exact weights, and one through
those rounded so far. Each matrix first makes up for what it can of the difference.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cogexp.core import console
from cogexp.core.files import flush_folder, replacing
from cogexp.making.quantize.tuned.gradients import Drift, read_sensitivity
from cogexp.making.quantize.tuned.network import Batch, Matrix, Network, Sublayer
from cogexp.making.quantize.tuned.rounding import round_matrix
from cogexp.models.compute.grids import GRIDS
from cogexp.runtime.llama.files import decoded
from cogexp.runtime.llama.header import TensorInfo, read_header

PROGRESS_FILE = "progress.safetensors"
_SECONDS_BETWEEN_SAVES = 30


class Tuner:
    """Overwrites the matrices in a quantized file, each in the type that it has there.

    `work` takes each matrix's place on its grid, and what it takes to go on after a stop.
    """

    def __init__(
        self, network: Network, batches: list[Batch], sensitivity: Path, path: Path, work: Path
    ) -> None:
        self.network, self.batches, self.sensitivity = network, batches, sensitivity
        self.path, self.work = path, work
        self.tensors = {tensor.name: tensor for tensor in read_header(path).tensors}
        self.exact = [network.enter(batch) for batch in batches]
        self.actual: list[Tensor] = []

    def run(self) -> None:
        network = self.network
        total = sum(matrix.weight.numel() for matrix in network.matrices())
        title = f"Tuning {self.path.stem}"
        with console.progress(title, total, "weight", unit_scale=True) as self.bar:
            for part in map(network.load, network.sublayers[self._start() :]):
                self._tune(part)
                if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
                    self._save(part.index + 1)
            if not network.tied:
                self._tune_head()

    def _start(self) -> int:
        """Gives the number of sublayers that are done."""
        self._saved, network = time.monotonic(), self.network
        if not (self.work / PROGRESS_FILE).exists():
            self._tune_embeddings()
            return 0
        saved = load_file(self.work / PROGRESS_FILE)
        done = int(saved["done"])
        self.exact, self.actual = (
            [saved[f"{kind}.{at}"].to(network.device, copy=True) for at in range(len(self.batches))]
            for kind in ("exact", "actual")
        )
        settled = [x for part in network.sublayers[:done] for x in (*part.readers, part.writer)]
        self.bar.update(sum(x.weight.numel() for x in (network.embeddings, *settled)))
        console.say(f"Going on with tuning {self.path.stem} after sublayer {done}.")
        return done

    def _save(self, done: int) -> None:
        streams = {"exact": self.exact, "actual": self.actual}
        state = {
            f"{kind}.{at}": rows.cpu()
            for kind, own in streams.items()
            for at, rows in enumerate(own)
        }
        flush_folder(self.work)
        with replacing(self.work / PROGRESS_FILE) as temporary:
            save_file(state | {"done": torch.tensor(done)}, temporary)
        self._saved = time.monotonic()

    def _tune_embeddings(self) -> None:
        table = self.network.load(self.network.embeddings)
        moments = read_sensitivity(self.sensitivity, table)
        assert moments is not None
        self._settle(table, table.weight, moments, None)
        self.actual = [self.network.enter(batch, table.weight) for batch in self.batches]

    def _tune_head(self) -> None:
        head = self.network.load(self.network.head)
        drift = self._input_drift(self.network.final_norm, head)
        self._settle(head, drift.for_inputs(head.weight, None), drift.inputs, None)

    def _tune(self, part: Sublayer) -> None:
        drift = self._input_drift(part.normed, part.readers[0])
        wanted = [self._advance_exact(part, index) for index in range(len(self.batches))]
        for reader in part.readers:
            outputs = read_sensitivity(self.sensitivity, reader)
            self._settle(reader, drift.for_inputs(reader.weight, outputs), drift.inputs, outputs)

        writer, inner = part.writer, []
        drift = Drift(writer.weight.shape[1], len(writer.weight), self.network.device)
        for hidden, batch, (targets, weights) in zip(
            self.actual, self.batches, wanted, strict=True
        ):
            inner.append(part.inner(part.normed(hidden), batch))
            drift.add(inner[-1], targets - writer(inner[-1]), weights)
        drift.close()
        outputs = read_sensitivity(self.sensitivity, writer)
        self._settle(writer, drift.for_outputs(writer.weight, outputs), drift.inputs, outputs)
        for hidden, rows in zip(self.actual, inner, strict=True):
            hidden += part.added(writer(rows))

    def _input_drift(self, norm: Callable[[Tensor], Tensor], reader: Matrix) -> Drift:
        width = reader.weight.shape[1]
        drift = Drift(width, width, self.network.device)
        for exact, actual, batch in zip(self.exact, self.actual, self.batches, strict=True):
            inputs = norm(actual)
            drift.add(inputs, norm(exact) - inputs, batch.weights)
        drift.close()
        return drift

    def _advance_exact(self, part: Sublayer, index: int) -> tuple[Tensor, Tensor]:
        """Returns what the rounded writer should put out, and how much each token counts.

        Whatever reads an output normalizes it first, so its error counts against its size.
        """
        before, batch = self.exact[index], self.batches[index]
        wanted = part.writer(part.inner(part.normed(before), batch))
        self.exact[index] = after = before + part.added(wanted)
        if part.after is None:  # it can then also cancel errors that the residual stream carries
            wanted = (after - self.actual[index]) / part.residual
            size = torch.maximum(before.square().mean(1), after.square().mean(1))
        else:
            size = wanted.float().square().mean(1)
        return wanted, batch.weights / (size[:, None] + 1e-12)

    def _settle(self, matrix: Matrix, aim: Tensor, inputs: Tensor, outputs: Tensor | None) -> None:
        """Write the matrix, and leave in `matrix.weight` the values that the file now holds."""
        tensor, order = self.tensors[matrix.name], self.network.file_rows(matrix)
        stored = stored_rows(self.path, tensor)
        if grid := GRIDS.get(tensor.type_name):
            rounded = round_matrix(aim, grid, inputs, outputs)
            stored[:] = grid.encode(rounded).cpu()[order].numpy()
            matrix.weight = rounded.values()
            rounded.save(self.work / f"{matrix.name}.grid")
        elif (values := decoded(stored, tensor.type)) is not None:
            matrix.weight = torch.from_numpy(values)[order.argsort()].to(aim.device)
        self.bar.update(aim.numel())


def stored_rows(path: Path, tensor: TensorInfo) -> np.ndarray:
    """A tensor's bytes in the file, to be read or written, as [rows, bytes]."""
    rows = tensor.elements // tensor.shape[0]
    return np.memmap(path, np.uint8, "r+", tensor.offset, (rows, tensor.size // rows))
