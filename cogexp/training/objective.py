"""The forward pass that a loss is given: plainly, as padded rows through the model's own code."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cogexp.core.errors import TrainingError
from cogexp.data.examples import Example
from cogexp.training.losses import SFT, Loss, OnLogProbs, Output

IGNORED = -100  # torch's and transformers' label for "no loss here"


class Objective(nn.Module):
    """Turns examples into a loss. It is a module so that DDP and FSDP can wrap it."""

    def __init__(self, model: nn.Module, device: torch.device, max_rows: int | None = None) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.max_rows = max_rows

    def split(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """The examples of each forward pass: about `budget` tokens, padding included."""
        if self.max_rows:
            # A model with state must meet its examples in their order, whatever the budget.
            starts = range(0, len(examples), self.max_rows)
            return [list(examples[start : start + self.max_rows]) for start in starts]
        groups: list[list[Example]] = []
        for example in sorted(examples, key=_longest, reverse=True):
            if groups and len(rows_of([*groups[-1], example])) * _longest(groups[-1][0]) <= budget:
                groups[-1].append(example)
            else:
                groups.append([example])
        return groups

    def active(self) -> AbstractContextManager[Any]:
        """Holds around a forward pass and its backward pass."""
        return nullcontext()

    def forward(self, examples: Sequence[Example], scale: float, loss: Loss = SFT) -> Tensor:
        """`scale` times the loss summed over the examples."""
        return loss.total(self.predict(rows_of(examples), loss is SFT), examples, scale)

    def predict(self, rows: Sequence[Example], with_own_loss: bool = False) -> Output:
        batch = {name: tensor.to(self.device) for name, tensor in padded(rows).items()}
        labels = batch["labels"] if with_own_loss else batch.pop("labels")
        output = self.model(batch.pop("input_ids"), **self.accepted(batch | {"use_cache": False}))
        return _PlainOutput(output, labels[:, 1:])

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those that the model's forward pass takes."""
        parameters = inspect.signature(self.model.forward).parameters
        if any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}


class _PlainOutput:
    def __init__(self, output: Any, labels: Tensor) -> None:
        self._output, self._trained = output, labels != IGNORED
        self.labels, self.own_loss = labels[self._trained], _part(output, "loss")

    def total(self, tokens: Tensor, loss: OnLogProbs, scale: float, whole: bool = False) -> Tensor:
        return loss(next(self.log_probs()).gather(1, tokens), slice(None)) * scale

    def log_probs(self) -> Iterator[Tensor]:
        yield logits_of(self._output)[:, :-1][self._trained].float().log_softmax(-1)


def rows_of(examples: Sequence[Example]) -> list[Example]:
    return [row for example in examples for row in example.rows]


def _longest(example: Example) -> int:
    return max(len(row.ids) for row in example.rows)


def padded(examples: Sequence[Example]) -> dict[str, Tensor]:
    shape = len(examples), max(len(example.ids) for example in examples)
    ids, mask = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    trained = torch.zeros(shape, dtype=torch.bool)
    for row, example in enumerate(examples):
        length = len(example.ids)
        ids[row, :length] = torch.tensor(example.ids)
        trained[row, :length] = torch.tensor(example.trained)
        mask[row, :length] = 1
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(trained, IGNORED)}


def logits_of(output: Any) -> Tensor:
    logits = _part(output, "logits")
    if logits is None:
        raise TrainingError(
            f"The model's forward returned a {type(output).__name__} with no logits. Return a "
            "tensor [rows, tokens, vocabulary], or a dict or object with `logits` or `loss`."
        )
    return logits


def _part(output: Any, name: str) -> Tensor | None:
    if isinstance(output, Tensor | tuple | list):
        parts = [output] if isinstance(output, Tensor) else output[:2]
        rank = {"loss": 0, "logits": 3}[name]
        return next((x for x in parts if isinstance(x, Tensor) and x.dim() == rank), None)
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
