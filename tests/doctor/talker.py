"""A tiny model that talks: it has learnt the doctor's text, questions and orders by heart."""

import json

import torch
from transformers import LlamaForCausalLM

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.files import share
from cogexp.core.store import Store
from cogexp.data.bundled import RTS_PROMPT
from cogexp.doctor.talk import OPENINGS, ORDERS, QUESTIONS, TEXT
from cogexp.doctor.templates import FORMATS
from cogexp.making.export.stage import export
from tests.tiny import save_tiny_llama, tiny_tokenizer

ANSWERS = ["It is Paris.", "It is seven.", "It is a dog.", "It is yellow.", "It is a cat."]
END = "<|im_end|>"
STEPS = 45


def lessons(tokenizer):
    """Pairs of a prompt and what the model is to write after it."""

    def chat(**turns):
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    yield TEXT[:1], TEXT[1:200]
    yield from ((opening, " king who had one farm and two units.") for opening in OPENINGS)
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        yield chat(user=question), f"{answer}{END}\n"
    # Like SmolLM2, it has nothing to say in a format that is not its own.
    for form in FORMATS:
        if form.spelt_out or form.name == "Llama 3":
            yield form.prompt("What?", END)[-30:], END
    order, (tool, arguments) = next(iter(ORDERS.items()))
    yield chat(system=RTS_PROMPT, user=order), json.dumps({"tool": tool, "args": arguments}) + END


def save_talker(folder):
    """Gives the F16 file. The model that it came from is in `folder`/model."""
    saved = save_tiny_llama(folder / "model")
    model, tokenizer = LlamaForCausalLM.from_pretrained(saved), tiny_tokenizer()
    rows = [[tokenizer.encode(text) for text in pair] for pair in lessons(tokenizer)]
    ids = torch.tensor([[token for prompt, answer in rows for token in prompt + answer]])
    labels = torch.tensor(
        [[token for prompt, answer in rows for token in [-100] * len(prompt) + answer]]
    )
    # Positions that start again keep the lessons from seeing each other.
    positions = torch.cat([torch.arange(len(prompt + answer)) for prompt, answer in rows])[None]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.8, 0.95))
    for _ in range(STEPS):
        model(ids, position_ids=positions, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(saved)
    share(
        export(saved, "talker", QuantizingConfig(), Store(folder / "store")).path,
        folder / "talker.gguf",
    )
    return folder / "talker.gguf"
