"""What the loop minimises, and its plain form: padded rows through the model's own forward."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cogexp.data.examples import Example
from cogexp.errors import TrainingError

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
        for example in sorted(examples, key=lambda example: -len(example.ids)):
            if groups and (len(groups[-1]) + 1) * len(groups[-1][0].ids) <= budget:
                groups[-1].append(example)
            else:
                groups.append([example])
        return groups

    def active(self) -> AbstractContextManager[Any]:
        """Holds around a forward pass and its backward pass."""
        return nullcontext()

    def forward(self, examples: Sequence[Example], scale: float) -> Tensor:
        """`scale` times the loss summed over the examples' trained tokens."""
        batch = {name: tensor.to(self.device) for name, tensor in padded(examples).items()}
        labels = batch["labels"]
        output = self.model(batch.pop("input_ids"), **self._accepted(batch | {"use_cache": False}))
        loss = _part(output, "loss")
        if loss is not None:  # the model's own mean, with whatever terms it adds
            return loss * (count_trained(examples) * scale)
        logits = logits_of(output)[:, :-1].flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") * scale

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.model.forward).parameters
        if any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}


def count_trained(examples: Sequence[Example]) -> int:
    return sum(int(example.trained.sum()) for example in examples)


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
