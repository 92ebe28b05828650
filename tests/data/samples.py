"""Short ways to write rows and to read them back."""

from itertools import groupby

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.read.rows import whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.reading import ReadCounts, read_items, read_path

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's weather.", "parameters": PARAMETERS},
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts):
    """Turns of the user and the assistant, in turn."""
    return {"messages": [turn(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]}


def call(arguments='{"city": "Oslo"}', name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read(path, **keys):
    return list(read_path(DataConfig(path=str(path), **keys)))


def counts_of(path, **keys):
    request, counts = whole_request(str(path), DataConfig(path=str(path), **keys)), ReadCounts()
    list(read_items(str(path), find_sources(str(path), request), request, counts))
    return counts


def refusal(path, **keys):
    with pytest.raises(DataError) as caught:
        read(path, **keys)
    return str(caught.value)


def trained_texts(tokenizer, rows):
    """The text of each stretch of trained tokens."""
    return [
        tokenizer.decode([token for token, _ in stretch])
        for row in rows
        for trained, stretch in groupby(zip(row.ids, row.trained, strict=True), lambda p: p[1])
        if trained
    ]
