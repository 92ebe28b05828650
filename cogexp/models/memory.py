"""A small language model with a memory that lasts from one example to the next.

It shows what cogexp asks of a model with state: keep the state in buffers, and offer it through
`get_cognitive_state()`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cogexp.core.config.data import TEXT_LENGTH


class SlotMemory(nn.Module):
    """Slots that hold running means of the hidden states that were routed to them.

    A pass reads before it writes, so no token sees its own future.
    """

    values: Tensor
    usage: Tensor

    def __init__(self, width: int, slots: int, write_rate: float) -> None:
        super().__init__()
        self.write_rate = write_rate
        self.address = nn.Linear(width, slots)
        self.output = nn.Linear(width, width)
        self.register_buffer("values", torch.zeros(slots, width))
        self.register_buffer("usage", torch.zeros(slots))

    def forward(self, hidden: Tensor, present: Tensor) -> Tensor:
        routes = self.address(hidden).softmax(-1)  # [rows, tokens, slots]
        recalled = self.output(routes @ self.values)
        if self.training:
            self._write(routes[present].float(), hidden[present].float())
        return recalled

    @torch.no_grad()
    def _write(self, routes: Tensor, hidden: Tensor) -> None:
        load = routes.sum(0)
        means = (routes.T @ hidden).float() / load.clamp(min=1e-6)[:, None]
        # New tensors, not in-place updates: the backward pass still needs the values just read.
        self.values = self.values.lerp(means, self.write_rate)
        self.usage = self.usage.lerp(load / len(routes), self.write_rate)


class MemoryLanguageModel(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        max_length: int | None = 256,
        slots: int = 64,
        write_rate: float = 0.05,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.max_length = max_length or TEXT_LENGTH  # None: data.max_length is unset
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(self.max_length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.memory = SlotMemory(width, slots, write_rate)
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        length = input_ids.shape[1]
        hidden = self.tokens(input_ids) + self.positions.weight[:length]
        # Padding comes last, so the causal mask already hides it from every real token.
        causal = nn.Transformer.generate_square_subsequent_mask(length, hidden.device)
        for block in self.blocks:
            hidden = block(hidden, causal, is_causal=True)
        present = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        hidden = hidden + self.memory(functional.normalize(hidden, dim=-1), present.bool())
        return functional.linear(self.norm(hidden), self.tokens.weight)

    def get_cognitive_state(self) -> dict[str, dict[str, Tensor]]:
        return {"memory": {"values": self.memory.values, "usage": self.memory.usage}}
