"""Sample replies to fixed prompts, as training goes on."""

from html import escape
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from cogexp.core.config.training import SamplesConfig
from cogexp.core.files import write_text
from cogexp.core.loggers import Logger
from cogexp.models.parts import undisturbed
from cogexp.runtime.chat.renderer import encode, render_prompt
from cogexp.training import processes
from cogexp.training.loop import Callback, Loop, Metrics
from cogexp.training.objective import logits_of


class Samples(Callback):
    """Writes step-N.html into `folder`, and logs it. `chat` is off for a model of plain text."""

    def __init__(
        self,
        cfg: SamplesConfig,
        tokenizer: Any,
        chat: bool,
        folder: Path,
        logger: Logger,
    ) -> None:
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.folder = folder
        self.logger = logger
        self.prompts = [
            encode(tokenizer, render_prompt(tokenizer, [_asked(prompt)]))
            if chat
            else tokenizer(prompt).input_ids
            for prompt in cfg.prompts
        ]

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        step = loop.progress.step
        if processes.rank() > 0 or (step % self.cfg.every and not loop.is_over):
            return
        model, hardware = loop.learner.model, loop.learner.hardware
        with undisturbed(model), hardware.autocast():
            replies = [self._reply(model, ids, hardware.device) for ids in self.prompts]
        rows = "".join(
            f"<tr><td>{escape(prompt)}</td><td>{escape(reply)}</td></tr>"
            for prompt, reply in zip(self.cfg.prompts, replies, strict=True)
        )
        page = (
            '<meta charset="utf-8"><table style="white-space: pre-wrap" border="1" cellpadding="6">'
            f"<tr><th>Prompt</th><th>Reply at step {step}</th></tr>{rows}</table>\n"
        )
        write_text(self.folder / f"step-{step}.html", page)
        self.logger.html("samples", page, step)

    def _reply(self, model: Any, ids: list[int], device: torch.device) -> str:
        cfg, end = self.cfg, self.tokenizer.eos_token_id
        options: dict[str, Any] = {"do_sample": cfg.temperature > 0}
        if cfg.temperature > 0:
            options |= {"temperature": cfg.temperature, "top_k": cfg.top_k, "top_p": cfg.top_p}
        if not isinstance(model, GenerationMixin) and not hasattr(model, "get_base_model"):
            model = _Generating(model, len(self.tokenizer))
            options |= {"use_cache": False, "eos_token_id": end}
        prompt = torch.tensor([ids or [end]], device=device)
        output = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=cfg.max_new_tokens,
            num_beams=cfg.num_beams,
            repetition_penalty=cfg.repetition_penalty,
            pad_token_id=end,
            **options,
        )
        return self.tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


def log_samples(folder: Path, logger: Logger) -> None:
    """Log the pages of an earlier training, for a run that reuses it."""
    pages = {int(path.stem.removeprefix("step-")): path for path in folder.glob("step-*.html")}
    for step in sorted(pages):
        logger.html("samples", pages[step].read_text(encoding="utf-8"), step)


def _asked(prompt: str) -> dict[str, str]:
    return {"role": "user", "content": prompt}


class _Generating(PreTrainedModel, GenerationMixin):
    """Lends transformers' beam search and sampling to a user's own module."""

    def __init__(self, module: nn.Module, vocabulary: int) -> None:
        super().__init__(PreTrainedConfig(vocab_size=vocabulary, num_hidden_layers=0))
        self.module = module
        self.generation_config = GenerationConfig()

    def forward(self, input_ids: Tensor, attention_mask: Any = None, **unused: Any) -> Any:
        recent = input_ids[:, -getattr(self.module, "max_length", input_ids.shape[1]) :]
        return CausalLMOutput(logits=logits_of(self.module(recent)))
