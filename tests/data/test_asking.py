"""Rows that are read for prediction: the right column, every row, and every cell as it was."""

import csv
import io
from dataclasses import replace

import pytest

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.read.rows import whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.reading import ReadCounts, read_items, reading_lines
from tests.data.samples import chat, counts_of, refusal

MESSAGE = {"instruction": "message"}
LOST, LATE = "I have lost my key again", "My pay came late"


def items(path, columns=None):
    request = whole_request(path, DataConfig(path, columns=columns or {}))
    request = replace(request, needs_answer=False, may_have_other_columns=True)
    return list(read_items(path, find_sources(path, request), request, ReadCounts()))


def prompts(path, columns=None):
    return [
        "|".join(x["content"] for x in item.record["messages"]) for item in items(path, columns)
    ]


@pytest.mark.parametrize(
    ("header", "columns", "asked"),
    [
        ("message,team", {}, MESSAGE),
        ("Question,Answer", {}, {"instruction": "Question"}),
        ("Frage,Wert", {"instruction": "frage", "output": "wert"}, {"instruction": "Frage"}),
        ("prompt,output", {"input": ""}, {"instruction": "prompt", "input": ""}),
    ],
)
def test_the_columns_that_the_model_reads_are_kept(header, columns, asked, save):
    path = save("a.csv", header + "".join(f"\nWhere is order {n},{'ab'[n % 2]}" for n in range(30)))
    assert counts_of(path, columns=columns).asked == asked


@pytest.mark.parametrize("columns", [MESSAGE, None])
@pytest.mark.parametrize(
    "text",
    [
        f"user,message\nann,{LOST}\nbo,{LATE}\n",
        f"id,message,amount\n1,{LOST},n/a\n2,{LATE},12.50\n",
        f"message,sent\n{LOST},2026-03-01T10:00:00Z\n{LATE},2026-03-02T10:00:00Z\n",
        f"message\n{LOST}\n{LATE}\n",
        f"Tickets\n\nid,message\n1,{LOST}\n\n2,{LATE}\n,\n",
        f"{LOST}\n{LATE}\n",
    ],
)
def test_the_message_is_asked_whatever_lies_beside_it(text, columns, save):
    assert prompts(save("a.csv", text), columns) == [LOST, LATE]


def test_columns_that_training_did_not_read_are_not_asked(save):
    path = save("a.csv", f"question,message,system,history,answer,response\nq,{LOST},Linux,n/a,a,b")
    assert prompts(path, MESSAGE) == [LOST]


def test_all_the_joined_columns_are_asked_and_none_may_be_missing(save):
    joined = {"instruction": "title+body"}
    assert prompts(save("a.csv", "Body,Title\nb,t\n,u\n"), joined) == ["t\n\nb", "u"]
    assert prompts(save("a.jsonl", [LOST]), joined) == [LOST]
    with pytest.raises(DataError, match="names no column body"):
        items(save("b.csv", "id,title\n1,t\n"), joined)


def test_a_users_name_is_not_trained_as_the_question(save):
    path = save("a.csv", f"user,message,reply\nann,{LOST},Oh dear\nbo,{LATE},So sorry\n")
    assert "no column is named as the instruction" in refusal(path)


@pytest.mark.parametrize("columns", [MESSAGE, None])
@pytest.mark.parametrize("word", ["Question", "text", "Hello, it broke", "a;question"])
def test_no_row_further_down_is_taken_for_the_header(word, columns, save):
    rows = [LOST, LATE, word, "Where is my badge"]
    assert prompts(save("a.csv", "\n".join(["message", *rows])), columns) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ["a", "", "b", ""]),
        ("a.jsonl", ["a", None, "b", None]),
        ("a.jsonl", [{"prompt": "a"}, {"prompt": None}, {"prompt": "b"}, {}]),
        ("a.jsonl", [chat("a"), chat(""), chat("b"), {"messages": None}]),
        ("a.csv", 'message\na\n\nb\n""\n\n'),
        ("a.csv", "id,message\n1,a\n,\n3,b\n4,\n"),
        ("a.txt", "a\n\nb\n\n"),
    ],
)
def test_an_empty_prompt_is_still_a_row(name, content, save):
    assert prompts(save(name, content), MESSAGE) == ["a", "", "b", ""]


def test_every_cell_is_the_files_own(save):
    rows = [["007", "  padded  ", "a\r\nb", " x"], ["8", "e\u0301\t", "\u200f-5 ", ""]]
    csv.writer(text := io.StringIO()).writerows([[" Id", "message", "", ""], *rows])
    found = items(save("a.csv", text.getvalue()), MESSAGE)
    assert [list(item.cells.values()) for item in found] == rows
    assert list(found[0].cells) == [" Id", "message", "column 3", "column 4"]


def test_skipped_rows_are_a_warning_and_no_line(save, monkeypatch):
    counts = counts_of(save("a.jsonl", [chat("a", "b"), chat("", "b")]), skip_bad_rows=True)
    monkeypatch.setattr(console, "warn", (warnings := []).append)
    assert len(list(reading_lines("a.jsonl", counts, 0))) == 1
    assert warnings == [
        "1 bad row skipped. The first is a.jsonl, line 2: in turn 1, the user's text is empty."
    ]
