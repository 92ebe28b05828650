"""Rounding a model's matrices in the order in which it runs them.

Two copies of the calibration data go through it: one through the exact weights, and one through
those rounded so far. Each matrix first makes up for what it can of the difference.
"""

from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from cogexp import console
from cogexp.llama.header import read_header
from cogexp.quantize.tuned.gradients import read_sensitivity
from cogexp.quantize.tuned.grids import GRIDS
from cogexp.quantize.tuned.moments import Drift
from cogexp.quantize.tuned.network import Batch, Matrix, Network, Sublayer
from cogexp.quantize.tuned.rounding import round_matrix


class Tuner:
    """Overwrites the matrices in a quantized file, each in the type that it has there."""

    def __init__(
        self, network: Network, batches: list[Batch], sensitivity: Path, path: Path
    ) -> None:
        self.network, self.batches, self.sensitivity = network, batches, sensitivity
        self.path = path
        self.tensors = {tensor.name: tensor for tensor in read_header(path).tensors}
        self.exact = [network.enter(batch) for batch in batches]
        self.actual: list[Tensor] = []

    def run(self) -> None:
        network = self.network
        total = sum(matrix.weight.numel() for matrix in network.matrices())
        title = f"Tuning {self.path.stem}"
        with console.progress(title, total, "weight", unit_scale=True) as self.bar:
            self._tune_embeddings()
            for part in map(network.load, network.sublayers):
                self._tune(part)
            if not network.tied:
                self._tune_head()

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
        drift = self._input_drift(part.norm, part.readers[0])
        wanted = [self._advance_exact(part, index) for index in range(len(self.batches))]
        for reader in part.readers:
            outputs = read_sensitivity(self.sensitivity, reader)
            self._settle(reader, drift.for_inputs(reader.weight, outputs), drift.inputs, outputs)

        writer, inner = part.writer, []
        drift = Drift(writer.weight.shape[1], len(writer.weight), self.network.device)
        for hidden, batch, (targets, weights) in zip(
            self.actual, self.batches, wanted, strict=True
        ):
            inner.append(part.inner(part.norm(hidden), batch))
            drift.add(inner[-1], targets, weights)
        drift.close()
        outputs = read_sensitivity(self.sensitivity, writer)
        self._settle(writer, drift.for_outputs(writer.weight, outputs), drift.inputs, outputs)
        for hidden, rows in zip(self.actual, inner, strict=True):
            hidden += part.added(writer(rows))

    def _input_drift(self, norm: torch.nn.Module, reader: Matrix) -> Drift:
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
        wanted = part.writer(part.inner(part.norm(before), batch))
        self.exact[index] = after = before + part.added(wanted)
        if part.after is None:  # it can then also cancel errors that the residual stream carries
            wanted = (after - self.actual[index]) / part.residual
            size = torch.maximum(before.square().mean(1), after.square().mean(1))
        else:
            size = wanted.square().mean(1)
        if part.writer.bias is not None:
            wanted -= part.writer.bias
        return wanted, batch.weights / (size[:, None] + 1e-12)

    def _settle(self, matrix: Matrix, aim: Tensor, inputs: Tensor, outputs: Tensor | None) -> None:
        """Write the matrix, and leave in `matrix.weight` the values that the file now holds."""
        tensor, order = self.tensors[matrix.name], self.network.file_rows(matrix)
        stored = np.memmap(
            self.path, np.uint8, "r+", tensor.offset, (len(aim), tensor.size // len(aim))
        )
        if grid := GRIDS.get(tensor.type_name):
            rounded = round_matrix(aim, grid, inputs, outputs)
            stored[:] = grid.encode(rounded).cpu()[order].numpy()
            matrix.weight = rounded.values()
        elif (values := _decoded(stored, tensor.type)) is not None:
            matrix.weight = values[order.argsort()].to(aim.device)
        self.bar.update(aim.numel())


def _decoded(stored: np.ndarray, kind: int) -> Tensor | None:
    """None where the gguf package cannot decode the type. Later layers then miss its error."""
    try:
        values = gguf.quants.dequantize(np.array(stored), gguf.GGMLQuantizationType(kind))
    except (NotImplementedError, ValueError):
        return None
    return torch.from_numpy(values).float()
