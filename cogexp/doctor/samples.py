"""What the doctor says to a model, all of it model-written, and the chat formats that it tries."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass

# Plain prose that any model of English predicts well, and that none has seen. The limits on the
# loss and the divergence were measured on this text: change it, and they need measuring again.
TEXT = """\
The town library opens at nine in the morning, and by ten most of the seats near the windows are \
taken. Students come to prepare for their exams, parents bring young children to hear a story, and \
older people read the newspapers that they no longer buy for themselves. The building used to be a \
school. When the school moved to the other side of the river, the council decided to keep it, \
although the roof was in poor condition and the repairs took more than two years.

Last winter, the staff asked visitors what they would like to change. Most of the answers were \
simple. People wanted longer opening hours, more places to charge a phone, and a quiet room where \
they could work without being disturbed. The library now stays open until eight on Mondays and \
Thursdays, and the number of visitors has risen by about 15 percent.

"We thought that nobody would come in the evening," the manager said. "We were wrong. If you make \
it easy for people to use a place, they will use it."
"""
OPENINGS = ("The sun rises in the east and sets in the", "Once upon a time, there was a")

# Each with words of which a reply that is on the subject holds one.
QUESTIONS = {
    "What is the capital of France?": ("paris",),
    "How many days are in a week?": ("seven", "7"),
    "Name the animal that barks. Answer in one sentence.": ("dog",),
    "Which colour is a ripe banana?": ("yellow",),
    "Translate the Spanish word gato into English.": ("cat",),
}
# Orders in the bundled game, each with the tool and the arguments that it calls for.
ORDERS = {
    "What is going on in the game?": ("get_game_state", {}),
    "Move unit 4 to x=10, y=25.": ("move_units", {"unit_ids": [4], "target_x": 10, "target_y": 25}),
    "Attack enemy 9 with units 2 and 3.": ("attack_unit", {"attacker_ids": [2, 3], "target_id": 9}),
}

# What looks like a special token: <|im_start|>, <start_of_turn>, </s>, [INST], <｜User｜>
MARKER = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|<\w+_of_\w+>|</?s>|<[be]os>|\[/?[A-Z_]{4,20}\]")


@dataclass(frozen=True)
class Format:
    """Each turn is a pattern with {} for its content."""

    name: str
    system: str
    user: str
    assistant: str  # {eos} stands for the model's own end token
    spelt_out: bool = False  # made for vocabularies with no tokens for it, so any model may know it

    @property
    def markers(self) -> set[str]:
        return set(MARKER.findall(self.user + self.assistant))

    def is_native(self, special: Container[str]) -> bool:
        """Whether a vocabulary with these special tokens was made for this format."""
        return bool(self.markers) and all(marker in special for marker in self.markers)

    def prompt(self, question: str, eos: str) -> str:
        turn = self.user.replace("{eos}", eos).replace("{}", question)
        return turn + self.assistant.partition("{}")[0]

    def closing(self, eos: str) -> str:
        return self.assistant.partition("{}")[2].replace("{eos}", eos)

    def template(self) -> str:
        """The format in Jinja, for a file's metadata. It knows nothing of tools."""
        return (
            "{% for message in messages %}"
            f"{{% if message['role'] == 'system' %}}{_expression(self.system)}"
            f"{{% elif message['role'] == 'assistant' %}}{_expression(self.assistant)}"
            f"{{% else %}}{_expression(self.user)}{{% endif %}}"
            "{% endfor %}{% if add_generation_prompt %}"
            f"{_expression(self.assistant.partition('{}')[0])}{{% endif %}}"
        )


def _expression(pattern: str) -> str:
    names = {"{}": "message['content']", "{eos}": "eos_token"}
    parts = [
        names.get(part) or json.dumps(part, ensure_ascii=False)
        for part in re.split(r"(\{\}|\{eos\})", pattern)
        if part
    ]
    return "{{ " + " + ".join(parts) + " }}" if parts else ""


def _by_role(name: str, turn: str, spelt_out: bool = False) -> Format:
    system, user, assistant = (turn.replace("ROLE", r) for r in ("system", "user", "assistant"))
    return Format(name, system, user, assistant, spelt_out)


FORMATS = (
    _by_role("ChatML", "<|im_start|>ROLE\n{}<|im_end|>\n"),
    _by_role("Llama 3", "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    _by_role("Phi-3", "<|ROLE|>\n{}<|end|>\n"),
    _by_role("Phi-4", "<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    _by_role("Granite", "<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    Format(
        "Gemma",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
    ),
    Format("DeepSeek", "{}", "<｜User｜>{}", "<｜Assistant｜>{}{eos}"),
    Format("Llama 2 or Mistral", "{}\n\n", "[INST] {} [/INST]", "{}{eos}", spelt_out=True),
    _by_role("Zephyr", "<|ROLE|>\n{}{eos}\n", spelt_out=True),
    Format(
        "Alpaca", "{}\n\n", "### Instruction:\n{}\n\n", "### Response:\n{}{eos}\n\n", spelt_out=True
    ),
    Format("Vicuna", "{}\n\n", "USER: {}\n", "ASSISTANT:{}{eos}\n", spelt_out=True),
)
