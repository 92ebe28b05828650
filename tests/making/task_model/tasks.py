"""A tiny random encoder, and small tasks whose answers have a frame."""

import json
import string
from itertools import product

import torch
from transformers import BertConfig, BertModel, BertTokenizer

OPENINGS = "", "please ", "now ", "can you ", "hello , ", "i need you to ", "okay ", "just "
ENDINGS = "", " today", " for me", " soon", " again", " thanks", " right away"
ACTS = {
    "Track a parcel that is still on its way": (
        "find my parcel",
        "track the box",
        "locate that delivery",
    ),
    "refund": ("give my money back", "refund the order", "return the payment"),
    "a": ("close my account", "delete the profile", "cancel that plan"),
}
LABELLED = [
    {"text": start + act + end, "label": label}
    for label, acts in ACTS.items()
    for start, act, end in product(OPENINGS, acts, ENDINGS[:4])
]
SYSTEM = "You run the lamps and the fan of a house."
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"type": "object", "properties": own}},
    }
    for name, own in {
        "dim": {"level": {"type": "integer"}},
        "fan": {"on": {"type": "boolean"}},
    }.items()
]


def chat(request, answer, **more):
    turn = {
        "role": "assistant",
        "content": answer if isinstance(answer, str) else json.dumps(answer),
    }
    return {"messages": [{"role": "user", "content": request}, turn], **more}


def calling(request, *calls):
    record = chat(request, "", tools=TOOLS)
    record["messages"][1]["tool_calls"] = [
        {
            "id": f"call{at}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(own)},
        }
        for at, (name, own) in enumerate(calls)
    ]
    record["messages"].insert(0, {"role": "system", "content": SYSTEM})
    return record


ORDERS = [
    calling(start + request + end, call)
    for at, (start, end) in enumerate(product(OPENINGS, ENDINGS))
    for request, call in (
        (f"dim the lamp to {at % 9 + 1}", ("dim", {"level": at % 9 + 1})),
        (("stop the fan", "start the fan")[at % 2], ("fan", {"on": bool(at % 2)})),
    )
]


def save_tiny_encoder(folder):
    texts = [row["text"] for row in LABELLED] + [row["messages"][1]["content"] for row in ORDERS]
    words = sorted({word for text in texts for word in text.split()})
    letters = [start + x for x in string.ascii_lowercase + string.digits for start in ("", "##")]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *words])
    BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(tokens), num_hidden_layers=1, max_position_embeddings=64, **sizes
    )
    BertModel(config).save_pretrained(folder)
    return folder
