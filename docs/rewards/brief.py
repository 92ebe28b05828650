"""Teach a model to answer in one short sentence. `python brief.py` writes the prompts."""

import re
from pathlib import Path

TRAINING = (
    "gravity, a volcano, democracy, a violin, bread, a glacier, inflation, a compiler, chess, "
    "a vaccine, poetry, a bridge, sleep, a desert, electricity, a library, jazz, a telescope, "
    "soil, a contract, coffee, a hurricane, memory, a bicycle, steel, a forest, algebra, a museum, "
    "oxygen, a passport, friendship, a battery, cotton, a whale, gardening, a satellite, salt, "
    "a newspaper, evolution, a harbour",
    [
        "What is {}? Answer in one sentence.",
        "In a few words, what is {}?",
        "Sum up {} in one sentence.",
        "I would like to know about {}. Be brief.",
    ],
)
HELD_OUT = (
    "magnetism, a lighthouse, cheese, an orchestra, taxation, a microscope, tennis, a river, "
    "photography, an antibiotic, glass, a spider, geometry, a parliament, tea, an earthquake, "
    "literacy, a submarine, wool, a comet, farming, a keyboard, rust, a cathedral, patience, "
    "a pyramid, honey, an airport, yoga, a camel, recycling, a clock",
    ["I keep hearing of {}. Give me the gist.", "My son asked me about {}. Keep it short."],
)


def score(reply: str, expected: str, record: dict) -> dict[str, float]:
    """One finished sentence of 6 to 14 words, which names the topic."""
    question = record["messages"][-2]["content"]
    topics = f"{TRAINING[0]}, {HELD_OUT[0]}".split(", ")
    topic = next(x.split()[-1] for x in topics if re.search(rf"\b{x}\b", question))
    words = len(reply.split())
    is_sentence = bool(re.fullmatch(r"[^.!?\n]+\.", reply))
    is_on_topic = topic in reply.lower() and reply not in question
    # Partial credit tells apart the replies of a group in which none is right.
    length = min(words / 6, max(1 - (words - 14) / 14, 0), 1)
    credit = (is_sentence + is_on_topic + length) / 3
    return {"credit": credit, "brief": credit == 1}


def prompts(topics: str, wordings: list[str]) -> list[str]:
    return [wording.format(topic) for topic in topics.split(", ") for wording in wordings]


if __name__ == "__main__":
    for name, part in {"prompts.txt": TRAINING, "held_out.txt": HELD_OUT}.items():
        Path(name).write_text("\n".join(prompts(*part)) + "\n")
