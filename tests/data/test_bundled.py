import csv
import json
import re
import runpy

import jsonschema
import pytest

from cogexp.core.config.data import DataConfig
from cogexp.data.bundled import RTS_HELD_OUT, RTS_PROMPT, RTS_TOOLS, RTS_TRAIN, TICKETS
from cogexp.data.prepare import prepare
from tests.conftest import ROOT
from tests.data.samples import chat, read


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "make_rts_data.py"))


def orders(path):
    return {row["messages"][1]["content"]: row["messages"][2]["content"] for row in read(path)}


def test_the_script_makes_the_files_that_ship(script):
    assert script["make_part"]("train") == RTS_TRAIN.read_text()
    assert script["make_part"]("held_out") == RTS_HELD_OUT.read_text()


def test_no_training_order_is_in_a_held_out_phrasing(script):
    def either(choices):
        return "(" + "|".join(map(re.escape, choices)) + ")"

    slots = {
        "units": r"(unit|soldier|troop)s? ([#\d, ]|and)+",
        "place": r"(position )?[\dxy=(),\[\] ]+",
        "enemy": r"(enemy|target|hostile)( unit)? #?\d+",
        "building": r"\w+",
    }
    phrasings = [p for tool in script["SHARES"] for p in script["phrasings_of"](tool, "held_out")]
    bodies = "|".join(re.sub(r"\\\{(\w+)\\\}", r"{\1}", re.escape(p)) for p in phrasings)
    whole = f"{either(script['OPENINGS'])}({bodies.format(**slots)}){either(script['ENDINGS'])}"
    pattern = re.compile(whole, re.I)
    assert all(map(pattern.fullmatch, orders(RTS_HELD_OUT)))
    assert not any(map(pattern.fullmatch, orders(RTS_TRAIN)))
    assert "show game state" in orders(RTS_HELD_OUT)


def test_every_answer_fits_its_schema_and_has_the_numbers_of_its_order():
    schemas = {
        tool["function"]["name"]: jsonschema.Draft7Validator(tool["function"]["parameters"])
        for tool in RTS_TOOLS
    }
    for order, answer in (orders(RTS_TRAIN) | orders(RTS_HELD_OUT)).items():
        made = json.loads(answer)
        schemas[made["tool"]].validate(made["args"])
        assert sorted(re.findall(r"\d+", order)) == sorted(re.findall(r"\d+", answer))
    for name, validator in schemas.items():
        assert all(word in RTS_PROMPT for word in (name, *validator.schema["required"]))


def test_the_held_out_part_comes_with_the_bundled_data_and_with_no_other(save, tokenizer, store):
    data = prepare(DataConfig(), tokenizer, store)
    assert list(data.eval.records) == read(RTS_HELD_OUT)
    assert (len(data.train.examples), len(data.eval.examples)) == (384, 128)
    rows = [chat(f"q{n}", "a") for n in range(10)]
    own = prepare(DataConfig(path=save("a.jsonl", rows)), tokenizer, store)
    assert all(record in rows for record in own.eval.records)


def test_each_ticket_is_in_one_file_and_its_answer_follows_the_system_prompt():
    tickets = []
    for call in read(TICKETS / "calls.jsonl") + read(TICKETS / "test.jsonl"):
        system, ticket, reply = (turn["content"] for turn in call["messages"])
        answer = json.loads(reply)
        assert f"- {answer['queue']}:" in system and isinstance(answer["urgent"], bool)
        assert answer["order_id"] in [None, *re.findall(r"[\w-]+", ticket)]
        tickets.append(ticket)
    for name in ("unanswered.csv", "off_topic.csv"):
        tickets += [x["ticket"] for x in csv.DictReader((TICKETS / name).read_text().splitlines())]
    assert len(set(tickets)) == len(tickets) == 120 + 150 + 300 + 30
