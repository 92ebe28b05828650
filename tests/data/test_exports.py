"""Labelled data as the tools export it gives ordinary records, or stops the run."""

import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.data.prepare import prepare
from cogexp.data.read.rows import whole_request
from cogexp.data.records.reading import reading_lines
from cogexp.data.records.stage import read_records
from tests.data.samples import PARAMETERS, WEATHER, call, chat, counts_of, read, refusal, turn

TEXTS = ["the lamp came broken", "refund the red kettle", "where is my tent", "the tent is torn"]
LABELS = ["damage", "refund", "track", "damage"]
ITEMS = ["lamp", "red kettle", "tent", "tent"]
SEVERAL = [["late", "broken"], ["refund"], [], ["broken"]]
PLACES = [(x.index(y), x.index(y) + len(y)) for x, y in zip(TEXTS, ITEMS, strict=True)]
ROWS = list(zip(TEXTS, LABELS, ITEMS, PLACES, SEVERAL, strict=True))

AS_LABELS = [chat(text, label) for text, label, *_ in ROWS]
AS_SPANS = [chat(text, f'{{"item": "{item}"}}') for text, _, item, *_ in ROWS]
AS_BOTH = [chat(t, f'{{"intent": "{label}", "item": "{item}"}}') for t, label, item, *_ in ROWS]
LISTS = ['["broken", "late"]', '["refund"]', "[]", '["broken"]']
AS_LISTS = [chat(*pair) for pair in zip(TEXTS, LISTS, strict=True)]
NAMES = ["broken", "late", "refund"]


def each(make):
    return [make(*row) for row in ROWS]


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def task(text, *values, **more):
    result = [{"from_name": name, "to_name": "text", "value": value} for name, value in values]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": result, **more}]}


def minimal(text, **controls):
    return {"text": text, "id": 1, **controls, "annotator": 1, "annotation_id": 7, "lead_time": 2.5}


def region(item, place):
    return {"start": place[0], "end": place[1], "text": item, "labels": ["item"]}


def prodigy(text, answer="accept", **keys):
    return {"text": text, **keys, "_input_hash": 1, "answer": answer}


def tags(text, item, first="B-item", rest="I-item"):
    marked = " ".join([first, *[rest] * item.count(" ")])
    return [x if "item" in x and x in marked else "O" for x in text.replace(item, marked).split()]


def conll(line, header="", **names):
    sentences = each(
        lambda t, _, i, *r: "".join(
            line.format(n=n, word=word, tag=tag) + "\n"
            for n, (word, tag) in enumerate(zip(t.split(), tags(t, i, **names), strict=True), 1)
        )
    )
    return header + "\n".join(sentences)


def rasa(example):
    blocks = each(lambda t, label, i, *_: f"- intent: {label}\n" + example(t, i))
    return 'version: "3.1"\nnlu:\n- synonym: tent\n  examples: |\n    - marquee\n' + "".join(blocks)


def completion(ending="stop", **message):
    choice = {"finish_reason": ending, "message": {"role": "assistant", **message}}
    return {"id": "c", "object": "chat.completion", "choices": [choice], "usage": {}}


def asking(text):
    return {"model": "m", "messages": [turn("user", text)]}


OPTIONS = [{"id": number, "text": name} for number, name in enumerate(NAMES)]
EXPORTS = {
    "label studio.json": (
        json.dumps(each(lambda t, x, *_: task(t, ("topic", {"choices": [x]})))),
        AS_LABELS,
    ),
    "label studio, several.jsonl": (
        each(lambda t, *r: task(t, *[("topic", {"choices": r[-1]})] * bool(r[-1]))),
        AS_LISTS,
    ),
    "label studio, both.jsonl": (
        each(lambda t, x, i, p, _: task(t, ("label", region(i, p)), ("kind", {"choices": [x]}))),
        AS_BOTH,
    ),
    "label studio, taxonomy.jsonl": (
        each(lambda t, x, *_: task(t, ("kind", {"taxonomy": [[x]]}))),
        AS_LABELS,
    ),
    "label studio, renamed.jsonl": (
        each(lambda t, x, i, *_: task(t, (i, {"choices": [x]}))),
        AS_LABELS,
    ),
    "json-min.json": (json.dumps(each(lambda t, x, *_: minimal(t, kind=x)) * 2), AS_LABELS * 2),
    "json-min, spans.jsonl": (each(lambda t, _, i, p, s: minimal(t, ner=[region(i, p)])), AS_SPANS),
    "label studio, spans.csv": (
        table(each(lambda t, _, i, p, s: minimal(t, label=json.dumps([region(i, p)])))),
        AS_SPANS,
    ),
    "label studio, several.csv": (
        table(
            each(
                lambda t, *r: minimal(
                    t, topic=json.dumps({"choices": r[-1]}) if r[-1][1:] else "".join(r[-1])
                )
            )
        ),
        AS_LISTS,
    ),
    "doccano.jsonl": (each(lambda t, x, *_: {"id": 1, "data": t, "label": [x]}), AS_LABELS),
    "doccano, early.jsonl": (
        [{"text": t, "annotations": [{"label": n % 2, "user": 1}]} for n, t in enumerate(TEXTS)],
        [chat(text, str(n % 2)) for n, text in enumerate(TEXTS)],
    ),
    "doccano.csv": (
        table(each(lambda t, *r: {"text": t, "label": "#".join(r[-1]), "Comments": "[]"})),
        AS_LISTS,
    ),
    "doccano, spans.jsonl": (
        each(lambda t, _, i, p, s: {"text": t, "label": [[*p, "item"]], "Comments": []}),
        AS_SPANS,
    ),
    "doccano, relations.jsonl": (
        each(
            lambda t, _, i, p, s: {
                "text": t,
                "entities": [{"id": 1, "label": "item", "start_offset": p[0], "end_offset": p[1]}],
                "relations": [],
            }
        ),
        AS_SPANS,
    ),
    "doccano, intents.jsonl": (
        each(lambda t, x, i, p, _: {"text": t, "cats": [x], "entities": [[*p, "item"]]}),
        AS_BOTH,
    ),
    "prodigy, choice.jsonl": (
        each(lambda t, *r: prodigy(t, options=OPTIONS, accept=list(map(NAMES.index, r[-1])))),
        AS_LISTS,
    ),
    "prodigy, spans.jsonl": (
        each(
            lambda t, _, i, p, s: prodigy(t, spans=[{"start": p[0], "end": p[1], "label": "item"}])
        ),
        AS_SPANS,
    ),
    "prodigy, binary.jsonl": (
        [prodigy(t, "accept" if x in s else "reject", label=x) for x in NAMES for t, *_, s in ROWS],
        AS_LISTS,
    ),
    "cats.jsonl": (
        each(lambda t, x, *_: {"text": t, "cats": {y: float(x == y) for y in LABELS}}),
        AS_LABELS,
    ),
    "spacy pairs.json": (
        json.dumps(each(lambda t, _, i, p, s: [t, {"entities": [[*p, "item"]]}])),
        AS_SPANS,
    ),
    "rasa.yml": (rasa(lambda t, i: f"  examples: |\n    - {t}\n"), AS_LABELS),
    "rasa, entities.yml": (
        rasa(lambda t, i: f"  examples: |\n    - {t.replace(i, f'[{i}](item:thing)')}\n"),
        AS_BOTH,
    ),
    "rasa, long form.yaml": (
        rasa(
            lambda t, i: (
                "  examples:\n  - text: |\n      "
                + t.replace(i, f'[{i}]{{"entity": "item", "value": "thing"}}')
                + "\n    metadata: {by: ann}\n"
            )
        ),
        AS_BOTH,
    ),
    "rasa.md": (
        "".join(each(lambda t, x, i, *_: f"## intent:{x}\n- {t.replace(i, f'[{i}](item)')}\n\n"))
        + "## lookup:item\n- stool\n",
        AS_BOTH,
    ),
    "rasa.json": (
        json.dumps(
            {
                "rasa_nlu_data": {
                    "common_examples": each(
                        lambda t, x, i, p, _: {
                            "text": t,
                            "intent": x,
                            "entities": [
                                {"start": p[0], "end": p[1], "value": "z", "entity": "item"}
                            ],
                        }
                    )
                }
            }
        ),
        AS_BOTH,
    ),
    "luis.json": (
        json.dumps(
            {
                "intents": [{"name": name} for name in LABELS],
                "utterances": each(
                    lambda t, x, i, p, _: {
                        "text": t,
                        "intent": x,
                        "entities": [{"entity": "item", "startPos": p[0], "endPos": p[1] - 1}],
                    }
                ),
            }
        ),
        AS_BOTH,
    ),
    "luis.lu": (
        "> a comment\n"
        + "".join(each(lambda t, x, i, *_: f"# {x}\n- {t.replace(i, f'{{@item={i}}}')}\n"))
        + "- send {item} back\n@ list size =\n- small\n",
        AS_BOTH,
    ),
    "fasttext.train": ("".join(each(lambda t, x, *_: f"__label__{x} , {t}\n")), AS_LABELS),
    "fasttext, label last.tsv": ("".join(each(lambda t, x, *_: f"{t}\t__LABEL__{x}\n")), AS_LABELS),
    "conll.txt": (conll("{word} NN B-NP {tag}", "-DOCSTART- -X- -X- O\n\n"), AS_SPANS),
    "conll, numbered.conll": (conll("{n}\t{word}\t{tag}", "# text = a\n"), AS_SPANS),
    "conll, tag first.bio": (conll("{tag}\t{word}"), AS_SPANS),
    "conll, bare tags.txt": (conll("{word} {tag}", first="item", rest="item"), AS_SPANS),
    "conll.csv": (conll("{word},{tag}", "token,tag\n"), AS_SPANS),
    "tokens.jsonl": (
        each(lambda t, x, i, *_: {"tokens": t.split(), "intent": x, "ner_tags": tags(t, i)}),
        AS_BOTH,
    ),
    "tokens.csv": (
        table(each(lambda t, _, i, *r: {"text": t, "slots": " ".join(tags(t, i))})),
        AS_SPANS,
    ),
    "a token a row.csv": (
        table(
            [
                {"Sentence #": "" if at else f"Sentence: {n}", "Word": word, "Tag": tag}
                for n, (t, _, i, *_) in enumerate(ROWS)
                for at, (word, tag) in enumerate(zip(t.split(), tags(t, i), strict=True))
            ]
        ),
        AS_SPANS,
    ),
    "prodigy, in capitals.csv": (
        table(
            [
                {"TEXT": t, "LABEL": x, "ANSWER": "ACCEPT" if x in s else "REJECT"}
                for x in NAMES
                for t, *_, s in ROWS
            ]
        ),
        AS_LISTS,
    ),
    "massive.csv": (
        table(each(lambda t, x, *_: {"Utt": t, "Annot_Utt": f"[a : {t}]", "Intent": x})),
        AS_LABELS,
    ),
    "lists.jsonl": (each(lambda t, *r: {"text": t, "labels": r[-1]}), AS_LISTS),
    "lists of one.jsonl": (each(lambda t, x, *_: {"text": t, "labels": [x]}), AS_LABELS),
    "as pandas prints.csv": (table(each(lambda t, *r: {"text": t, "tags": r[-1]})), AS_LISTS),
    "as numpy prints.csv": (
        table(each(lambda t, *r: {"text": t, "tags": str(r[-1]).replace(",", "")})),
        AS_LISTS,
    ),
    "vector.jsonl": (
        each(lambda t, *r: {"text": t, "labels": [int(x in r[-1]) for x in NAMES], "names": NAMES}),
        AS_LISTS,
    ),
    "columns.csv": (
        table(each(lambda t, *r: {"Review": t} | {x: int(x in r[-1]) for x in NAMES})),
        AS_LISTS,
    ),
    "ticks.csv": (
        table(each(lambda t, *r: {"Review": t} | {x: "x" * (x in r[-1]) for x in NAMES})),
        AS_LISTS,
    ),
    "litellm.jsonl": (
        each(lambda t, x, *_: asking(t) | {"status": "success", "response": completion(content=x)}),
        AS_LABELS,
    ),
    "proxy.csv": (
        table(
            each(
                lambda t, x, *_: {
                    "request_body": json.dumps(asking(t)),
                    "response_body": json.dumps(completion(content=x)),
                }
            )
        ),
        AS_LABELS,
    ),
    "anthropic log.jsonl": (
        each(
            lambda t, x, *_: {
                "request": asking(t),
                "response": {
                    "type": "message",
                    "content": [{"type": "text", "text": x}],
                    "stop_reason": "end_turn",
                },
            }
        ),
        AS_LABELS,
    ),
    "responses log.jsonl": (
        each(
            lambda t, x, *_: {
                "request": {"input": t},
                "response": {
                    "object": "response",
                    "output": [turn("assistant", [{"type": "output_text", "text": x}])],
                },
            }
        ),
        AS_LABELS,
    ),
}


def stored(path, store, guessed=None, **keys):
    request = replace(whole_request(path, DataConfig(path)), guessed=guessed or {}, **keys)
    return read_records(path, request, store)


def answers(records):
    return [record["messages"][-1]["content"] for record in records]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_records_that_it_means(name, save, store):
    content, expected = EXPORTS[name]
    path = save(name, content)
    assert read(path) == expected
    assert list(stored(path, store, may_lack_answer=True).mapped()) == expected
    for_prediction = stored(path, store, needs_answer=False).mapped()
    assert set(TEXTS) <= set(answers(for_prediction))
    on_windows = b"\xef\xbb\xbf" + Path(path).read_bytes().replace(b"\n", b"\r\n")
    assert read(save(name, on_windows)) == expected


@pytest.mark.parametrize("between", [";", "; ", "|", ",", ", "])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_several_labels_in_a_cell(between, delimiter, save):
    rows = each(lambda t, *r: {"message": t, "team": between.join(r[-1])})
    rows.append({"message": "it is very late", "team": "late"})
    expected = [*AS_LISTS, chat("it is very late", '["late"]')]
    assert read(save("a.csv", table(rows * 2, delimiter=delimiter))) == expected * 2


@pytest.mark.parametrize(
    "labels",
    [("C#", "C", "F#"), ("Yes", "Yes, partly", "No"), ("4", "4,5", "5"), ("a|b", "a|c", "d|e")],
)
def test_a_label_with_such_a_sign_in_it_stays_whole(labels, save):
    rows = [{"text": f"Remark number {n}", "label": labels[n % 3]} for n in range(9)]
    assert answers(read(save("a.csv", table(rows)))) == [*labels] * 3


def test_the_first_row_with_two_labels_may_be_in_the_last_file(save, tmp_path):
    save("d/1.jsonl", [{"text": "a", "labels": ["x"]}] * 200)
    save("d/2.jsonl", [{"text": "b", "labels": ["y", "x"]}])
    assert set(answers(read(tmp_path / "d"))) == {'["x"]', '["x", "y"]'}


def test_held_out_rows_are_answered_in_the_form_of_the_training_rows(save, store):
    trained = stored(save("a.jsonl", EXPORTS["lists.jsonl"][0]), store).counts.guessed
    held_out = stored(save("b.csv", "text,labels\nso late,late\n"), store, trained)
    assert answers(held_out.mapped()) == ['["late"]']
    trained = stored(save("a.yml", EXPORTS["rasa, entities.yml"][0]), store).counts.guessed
    held_out = stored(save("b.yml", EXPORTS["rasa.yml"][0]), store, trained)
    assert answers(held_out.mapped())[0] == '{"intent": "damage"}'


def test_an_ordered_list_under_an_answers_name_is_no_set_of_labels(save):
    rows = [{"prompt": f"Plan {n}", "output": ["open", "close"]} for n in range(5)]
    assert answers(read(save("a.jsonl", rows)))[0] == '["open", "close"]'


def test_a_label_column_may_be_called_question_or_hold_a_plus(save):
    rows = [{"text": t, "question": n % 2, "C++": n // 2, "bug": 0} for n, t in enumerate(TEXTS)]
    expected = ["[]", '["question"]', '["C++"]', '["C++", "question"]']
    assert answers(read(save("a.csv", table(rows)))) == expected


def test_a_field_that_comes_twice_is_a_list_and_offsets_count_as_the_tool_counts(save):
    entities = [{"entity": "city", "startPos": at, "endPos": at + 3} for at in (11, 3)]
    rows = {"utterances": [{"text": "😀 Oslo to Rome", "intent": "go", "entities": entities}]}
    expected = '{"intent": "go", "city": ["Oslo", "Rome"]}'
    assert answers(read(save("a.json", json.dumps(rows)))) == [expected]
    rows = [{"text": " 😀 Oslo now", "label": [[3, 7, "city"]]}]
    assert answers(read(save("a.csv", table(rows)))) == ['{"city": "Oslo"}']
    rows = [{"tokens": [*"去北京上海"], "tags": ["O", "B-to", "E-to", "I-to", "I-to"]}]
    assert read(save("a.jsonl", rows)) == [chat("去北京上海", '{"to": ["北京", "上海"]}')]


def test_what_was_rejected_or_skipped_is_never_a_right_answer(save):
    good, wrong = task("a b c", ("kind", {"choices": ["x"]})), ("kind", {"choices": ["wrong"]})
    both = task("d e f", wrong, was_cancelled=True)
    both["annotations"].insert(0, good["annotations"][0])
    unseen = {"data": {"text": "g h i"}, "annotations": [], "predictions": [{"result": [wrong]}]}
    rejected = task("j k l", wrong, reviews=[{"accepted": False}])
    path = save("a.jsonl", [good, both, unseen, rejected, task("m n o", wrong, was_cancelled=True)])
    assert read(path) == [chat("a b c", "x"), chat("d e f", "x")]
    assert "1 row left out as not labelled, 2 rows left out as rejected" in said(path)
    rows = [prodigy(x, x, accept=[x]) for x in ("accept", "reject", "ignore")]
    assert read(save("b.jsonl", rows)) == [chat("accept", "accept")]
    rows = [{"id": 1, "text": text, "label": [*text[1:]], "Comments": []} for text in ("ax", "b")]
    assert read(save("c.jsonl", rows)) == [chat("ax", "x")]


def test_a_binary_verdict_says_nothing_of_other_labels(save):
    rows = [prodigy("a", label="X"), prodigy("b", "reject", label="X")]
    assert read(save("a.jsonl", rows)) == [chat("a", '["X"]'), chat("b", "[]")]
    assert read(save("a.jsonl", [*rows, prodigy("c", label="Y")])) == [chat(*"aX"), chat(*"cY")]


def said(path):
    return "\n".join(reading_lines("a", counts_of(path), 0))


def test_a_log_is_trained_on_the_replies_that_were_whole(save):
    failed = asking("b") | {"call_type": "completion", "status": "failure", "response": {}}
    calling = {
        "messages": chat(*"cde")["messages"],
        "model_parameters": {"tools": [WEATHER]},
        "response": completion("tool_calls", content=None, tool_calls=[call()]),
    }
    cut = asking("f") | {"response": completion("length", content="It is")}
    path = save("a.jsonl", [failed, calling, cut])
    earlier = [turn("user", "c"), turn("assistant", "d", weight=0), turn("user", "e")]
    reply = turn("assistant", "", tool_calls=[call()])
    assert read(path) == [{"messages": [*earlier, reply], "tools": [WEATHER]}]
    assert "1 row left out as failed calls, 1 row left out as replies that were cut" in said(path)
    assert "\n  Recognised: a log of requests." in said(path)


def test_a_batchs_replies_are_joined_to_its_requests(save, tmp_path):
    def result(name, body):
        return {"custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}

    results = [result(x, completion(content=x * 2)) for x in "ba"] + [result("c", {"error": {}})]
    assert "the batch's input file" in refusal(save("d/a_output.jsonl", results))
    save("d/input.jsonl", [{"custom_id": x, "body": asking(x)} for x in "abc"])
    assert read(tmp_path / "d") == [chat("a", "aa"), chat("b", "bb")]
    assert counts_of(tmp_path / "d").left_out == {"as failed calls": 1}
    save("d/other_output.jsonl", results)
    assert "Two results have the custom_id" in refusal(tmp_path / "d")


@pytest.mark.parametrize("spell", [lambda x: x, json.dumps])
@pytest.mark.parametrize(
    "parameters",
    [PARAMETERS, {"city": {"type": "str"}}, {"city": {"type": "string", "required": True}}],
)
def test_queries_with_tools_and_answers_are_tool_calls(parameters, spell, save):
    tools = spell([WEATHER["function"] | {"parameters": parameters}])
    calls = [[], [{"name": "weather", "arguments": {"city": "Oslo"}}]]
    path = save("a.jsonl", [{"query": "a", "tools": tools, "answers": spell(x)} for x in calls])
    replies = [turn("assistant", "[]"), turn("assistant", "", tool_calls=[call()])]
    assert read(path) == [{"messages": [turn("user", "a"), x], "tools": [WEATHER]} for x in replies]


def test_class_labels_are_read_by_their_names(tmp_path):
    import datasets

    kinds, names = sorted(set(LABELS)), ["O", "B-item", "I-item"]
    labelled = datasets.Dataset.from_dict({"text": [*TEXTS, "z"], "label": [0, 1, 2, 0, -1]})
    labelled = labelled.cast_column("label", datasets.ClassLabel(names=kinds))
    rows = each(
        lambda t, _, i, *r: {"tokens": t.split(), "ner": list(map(names.index, tags(t, i)))}
    )
    tagged = datasets.Dataset.from_list(rows)
    tagged = tagged.cast_column("ner", datasets.List(datasets.ClassLabel(names=names)))
    for name, data, expected in (("a", labelled, AS_LABELS), ("b", tagged, AS_SPANS)):
        data.to_parquet(tmp_path / f"{name}.parquet")
        data.save_to_disk(tmp_path / name)
        assert read(tmp_path / f"{name}.parquet") == read(tmp_path / name) == expected


def test_a_folder_for_each_class(save, tmp_path):
    for number, (text, label, *_) in enumerate(ROWS):
        save(f"d/train/{label}/test_{number}.txt", f"{text}\n")
    for name in ("d/test/track/1.txt", "d/train/unsup/1.txt", "d/README"):
        save(name, "any news")
    assert (
        read(tmp_path / "d") == read(tmp_path / "d/train") == [AS_LABELS[n] for n in (0, 3, 1, 2)]
    )
    assert read(tmp_path / "d", split="test") == [chat("any news", "track")]
    assert read(tmp_path / "d", columns={"text": "text"})[0] == {"text": f"{TEXTS[0]}\n"}


def test_a_rasa_project_is_read_without_its_stories(save, tmp_path):
    save("d/nlu.yml", EXPORTS["rasa.yml"][0])
    save("d/stories.yml", "stories:\n- story: a\n  steps:\n  - intent: track\n")
    assert read(tmp_path / "d") == AS_LABELS


def test_all_columns_of_text_are_asked_but_none_that_gives_the_label_away(save):
    rows = each(
        lambda t, x, i, *_: {
            "Details": f"It is about the {i} of order {len(t)}",
            "Subject": t,
            "notes": f"This is plainly {x}, see {t}",
            "label_description": f"Anything to do with {x}",
            "label": x,
        }
    )
    path = save("a.csv", table(rows))
    assert read(path) == [chat(f"{x['Subject']}\n\n{x['Details']}", x["label"]) for x in rows]
    assert counts_of(path).asked == {"instruction": "Subject+Details"}


@pytest.mark.parametrize("header", ["Frage,Antwort,Thema", "text,response,label"])
def test_an_answer_is_not_taken_for_more_of_the_question(header, save):
    lines = "".join(f"Where is room {n}?,It is on floor {n},{'ab'[n % 2]}\n" for n in range(30))
    assert "Say which to use" in refusal(save("a.csv", f"{header}\n{lines}"))


@pytest.mark.parametrize("name", ["partition", "Use"])
def test_a_column_of_splits_is_the_split(name, save, tokenizer, store):
    splits = ["Train", "dev", "TEST", ""]
    rows = [{"text": t, name: splits[n], "intent": "ab"[n % 2]} for n, t in enumerate(TEXTS)]
    path = save("a.csv", table(rows))
    data = prepare(DataConfig(path), tokenizer, store)
    parts = [list(part.records) for part in (data.train, data.eval, data.test)]
    assert parts == [[chat(TEXTS[n], "ab"[n % 2]) for n in at] for at in ((0, 3), (1,), (2,))]
    assert "has no split extra" in refusal(path, split="extra")


def test_a_file_of_test_rows_beside_others_is_not_trained_on(save, tmp_path):
    for name, split in (("a", "test"), ("b", "fit")):
        save(f"d/{name}.jsonl", [{"prompt": name, "output": "x", "split": split}])
    assert read(tmp_path / "d") == [chat("b", "x")]


def test_a_class_called_train_is_no_split(save):
    rows = [{"text": f"Trip number {n}", "by": "train" if n < 150 else "bus"} for n in range(200)]
    assert len(read(save("a.csv", table(rows)))) == 200


UNREAD = {
    "no label repeats.csv": "text,team\nmy pay is late,payroll\nthe screen is dark,it\n",
    "scores.csv": "text,score\n" + "".join(f"Remark {n},0.{n}1\n" for n in range(30)),
    "long letters.jsonl": [{"text": f"{n} word" * 400, "team": "ab"[n % 2]} for n in range(6)],
    "nested.jsonl": [{"text": text, "meta": {"label": label}} for text, label, *_ in ROWS],
    "unknown.jsonl": [{"text": text, "marks": [{"from": 1, "kind": "a"}]} for text in TEXTS],
    "tabs.txt": "".join(each(lambda t, x, *_: f"{x}\t{t}\n")),
    "colons.txt": "".join(each(lambda t, x, *_: f"{x}: {t}\n")) * 2,
    "last.txt": "".join(each(lambda t, x, *_: f"{t};{x}\n")) * 2,
    "numbers.txt": "".join(f"{n % 2} a remark on the {x}\n" for n, x in enumerate(ITEMS)),
    "inline.txt": "".join(each(lambda t, _, i, *r: t.replace(i, f"[{i}](item)") + "\n")),
    "other.yml": "intents:\n  track:\n  - where is it\n",
    "other.xml": '<?xml version="1.0"?>\n<rows><row label="a">b</row></rows>',
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_file_with_structure_is_plain_text_only_when_told(name, save):
    path = save(name, UNREAD[name])
    message = refusal(path)
    assert "+data.columns.text=text" in message
    assert "text" in read(path, columns={"text": "text"})[0]
    if columns := dict(re.findall(r"columns\.(instruction|output)=([\w.]+)", message)):
        assert "messages" in read(path, columns=columns)[0]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"text": "ab", "label": [[0, 9, "x"]]}], "line 1: the span"),
        (
            [
                {"text": f"Remark {n}", "late": n % 2, "lost": n // 9 if n else "?"}
                for n in range(18)
            ],
            'line 1: "lost" is ?. Write 0 or 1',
        ),
        ([{"tokens": ["a", "b"], "ner_tags": [0, 1]}], "numbers without names"),
        ([task("a b c", ("box", {"x": 3.5, "y": 8}))], "no label or span of a known kind"),
    ],
)
def test_an_annotation_that_cannot_be_read_stops_the_run(rows, cause, save):
    assert cause in refusal(save("a.jsonl", rows))
