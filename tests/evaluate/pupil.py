"""A tiny model that has learnt a few chats by heart, so that it makes real tool calls."""

import json

import torch

from cogexp.runtime.chat.renderer import Renderer
from tests.tiny import save_tiny_llama

TEMPLATE = (
    "{% if tools %}{% for tool in tools %}{{ tool.function.name }} "
    "{{ tool.function.description }} {% endfor %}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' + message.content }}"
    "{% for call in message.tool_calls %}"
    '<call>{"name": "{{ call.function.name }}", '
    '"args": {{ call.function.arguments | tojson }}}</call>'
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("move", x={"type": "integer"}), tool("build", what={"enum": ["farm", "wall"]})]


def says(text, role="assistant"):
    return {"role": role, "content": text}


def calls(*pairs):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in pairs]
    items = [{"id": "call00001", "type": "function", "function": item} for item in functions]
    return {**says(""), "tool_calls": items}


def chat(question, *turns):
    return {"messages": [says(question, "user"), *turns], "tools": TOOLS}


def order(question, name, **arguments):
    answer = says(json.dumps({"tool": name, "args": arguments}))
    return {"messages": [says("game", "system"), says(question, "user"), answer]}


CHATS = [
    chat("go 7", calls(("move", {"x": 7}))),
    chat("farm", calls(("build", {"what": "farm"})), says("ok", "tool"), says("It is there.")),
    chat("both", calls(("move", {"x": 1}), ("build", {"what": "wall"}))),
    chat("hello", says("What is the order?")),
    chat("tower", calls(("build", {"what": "tower"}))),  # which breaks the schema
]
ORDERS = [order("state", "get_game_state"), order("attack", "attack_unit", target_id=45)]


def teach(folder):
    from transformers import AutoModelForCausalLM

    from cogexp.models.tokenizer import load_tokenizer

    save_tiny_llama(folder, hidden_size=64, intermediate_size=128, num_attention_heads=2)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), load_tokenizer(folder)
    tokenizer.chat_template = TEMPLATE
    render = Renderer(tokenizer)
    texts = [render(x["messages"], x.get("tools"), prompt=False) for x in CHATS + ORDERS]
    rows = [torch.tensor(tokenizer.encode(text)) for text in texts]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(150):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
