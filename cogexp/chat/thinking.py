"""The block of thoughts with which a reasoning model opens its reply."""

import re

# Most models' tags, then Gemma 4's and Mistral's.
_TAGS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
OPENINGS = tuple(_TAGS)
# The prompt may have opened the block, and a reply that was cut off does not close it.
_CLOSED = re.compile(f".*?(?:{'|'.join(map(re.escape, _TAGS.values()))})", re.DOTALL)


def is_still_thinking(reply: str) -> bool:
    return reply.lstrip().startswith(OPENINGS) and not _CLOSED.match(reply)


def without_thoughts(reply: str) -> str:
    closed = _CLOSED.match(reply)
    return reply[closed.end() :] if closed else "" if is_still_thinking(reply) else reply
