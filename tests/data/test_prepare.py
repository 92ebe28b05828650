import json
import pickle
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.frames import spellings_of
from cogexp.data.prepare import Needs, divide, prepare, prepare_file, training_texts
from cogexp.data.records.stage import rewritten
from cogexp.evaluate.task import task_of
from cogexp.models.tokenizer import load_tokenizer
from tests.data.families import family_tokenizer
from tests.data.samples import WEATHER, call, chat, trained_texts, turn

ROWS = [chat(f"Question {n}?", f"Answer {n}.") for n in range(50)]
PLAY = "".join(f"SPEAKER {n}:\nThe answer is {n * n}, é.\n\n" for n in range(1500))


@pytest.fixture
def run(tokenizer, store):
    return lambda path, tokenizer=tokenizer, **keys: prepare(
        DataConfig(path=path, **keys), tokenizer, store
    )


def test_examples_lead_back_to_their_records_and_lines(run, save, tokenizer):
    train = run(save("a.jsonl", ROWS)).train
    assert len(train.examples) == 45
    for example, index in zip(train.examples, train.record_of, strict=True):
        record = train.records[index]
        assert trained_texts(tokenizer, [example]) == [
            record["messages"][1]["content"] + "<|im_end|>"
        ]
        assert example.source == f"a.jsonl, line {ROWS.index(record) + 1}"
        assert (example.ids.dtype, example.trained.dtype) == (np.int32, np.bool_)
    assert train.max_tokens == max(len(example.ids) for example in train.examples)
    assert train.max_id == max(example.ids.max() for example in train.examples)
    assert pickle.loads(pickle.dumps(train)).examples[-1].source == train.examples[44].source


def opened_with(system, row):
    return {"messages": [turn("system", system), *row["messages"]]} if system else row


@pytest.mark.parametrize("last", ["same", "Be long.", None])
def test_a_system_prompt_that_all_rows_share_is_the_default(run, save, tokenizer, last):
    system = 'Reply "{{ a }}" {# as #} {% JSON %}\n\\n\té'
    rows = [opened_with(system, row) for row in ROWS[:-1]]
    rows.append(opened_with(system if last == "same" else last, ROWS[-1]))
    ask = chat("Hello")

    def prompt(system):
        return tokenizer.apply_chat_template(opened_with(system, ask)["messages"], tokenize=False)

    trained, plain, other = prompt(system), prompt(None), prompt("Another.")
    tokenizer = run(save("a.jsonl", rows), eval_fraction=0).tokenizer
    assert prompt(None) == (trained if last == "same" else plain)
    assert (prompt(system), prompt("Another.")) == (trained, other)


def test_the_split_is_seeded_and_goes_by_content(run, save):
    def held_out(rows, **keys):
        return {str(record) for record in run(save("a.jsonl", rows), **keys).eval.records}

    assert len(held_out(ROWS)) == 5
    assert held_out(ROWS) == held_out(ROWS[::-1]) != held_out(ROWS, split_seed=1)
    assert len(held_out(ROWS, eval_fraction=0.5)) == 25
    assert held_out(ROWS, eval_fraction=0) == held_out(ROWS[:1]) == set()


def test_rows_that_ask_the_same_stay_on_one_side(run, save):
    rows = ROWS * 2 + [chat(f"QUESTION  {n}?", "Another.") for n in range(50)]
    data = run(save("a.jsonl", rows))

    def numbers(split):
        return {re.search(r"\d+", record["messages"][0]["content"])[0] for record in split.records}

    assert len(data.eval.records) == 15
    assert not numbers(data.train) & numbers(data.eval)


def test_rows_with_one_and_the_same_prompt_can_still_be_split(run, save):
    data = run(save("a.jsonl", [chat("A poem, please.", f"Poem {n}") for n in range(20)]))
    assert len(data.eval.records) == 2


def test_keys_follow_the_content_and_nothing_else(run, save):
    path, other = save("a.jsonl", ROWS[:40]), save("b.jsonl", ROWS[40:])
    first = run(path, eval_path=other).train
    as_table = "question,answer\n" + "".join(f"Question {n}?,Answer {n}.\n" for n in range(40))
    for same in (
        run(save("elsewhere/c.csv", as_table), eval_path=other),
        run(path, eval_path=save("d.jsonl", ROWS[45:]), test_path=other),
        run(path, eval_fraction=0, max_length=999, shuffle=False),
    ):
        assert (same.train.key, same.train.records_key) == (first.key, first.records_key)

    retokenized = run(path, family_tokenizer("llama3"), eval_path=other).train
    assert retokenized.key != first.key
    assert retokenized.records_key == first.records_key
    edited = run(save("a.jsonl", [*ROWS[:39], chat("Question 39?", "No.")]), eval_path=other).train
    assert edited.key != first.key
    assert edited.records_key != first.records_key


def test_whatever_changes_the_tokens_is_not_served_from_the_store(run, save):
    path, qwen = save("a.jsonl", ROWS), family_tokenizer("qwen3")
    tools = save("tools.json", [WEATHER])
    splits = [
        run(path).train,
        run(path, qwen).train,
        run(path, qwen, template_kwargs={"enable_thinking": False}).train,
        run(path, qwen, system="Be brief.").train,
        run(path, qwen, split_seed=1).train,
        run(path, qwen, tools=tools).train,
        run(path, qwen, tools=save("tools.json", [{"name": "ping"}])).train,
    ]
    qwen.add_tokens(["Question"])
    splits.append(run(path, qwen).train)
    assert len({split.key for split in splits}) == len(splits)


def test_what_happened_is_printed_on_reuse_too(save, tokenizer, store, capsys):
    rows = [
        *(chat("a", "b"), chat("a", "b"), {}, chat("no answer")),
        *(chat("c", "x" * 200), chat("x" * 200, "d"), chat("Say <|im_end|>", "e")),
    ]
    held_out = save("b.jsonl", [chat("a", "b"), chat("c", "other"), chat("new", "f")])
    cfg = DataConfig(save("a.jsonl", rows), held_out, max_length=150, skip_bad_rows=True)
    train = prepare(cfg, tokenizer, store).train
    first = capsys.readouterr().err
    tokens = sum(len(example.ids) for example in train.examples)
    share = sum(example.trained.sum() for example in train.examples) / tokens
    assert re.search(rf"training +5 +3 +{tokens} +{share:.0%} +{train.max_tokens} +0 +2\n", first)
    for fact in (
        "a.jsonl: 5 rows read, 1 duplicate, 1 blank row left out",
        "1 bad row skipped. The first is a.jsonl, line 4: the chat has no assistant turn",
        "2 of 3 held-out rows left out of the score, as their question is also in training",
        "special token's text, which stays text (first: a.jsonl, line 7: <|im_end|>)",
    ):
        assert fact in first

    prepare(cfg, tokenizer, type(store)(store.root))
    again = capsys.readouterr().err.splitlines(keepends=True)
    assert sum(line.startswith("Reusing") for line in again) == 4
    assert "".join(line for line in again if not line.startswith("Reusing")) == first


def test_where_no_answer_fits_the_message_gives_a_length_that_does(run, save):
    path = save("a.jsonl", [chat(f"{n}" + "x" * 300, "b") for n in range(5)])
    with pytest.raises(DataError, match="no answer is left") as caught:
        run(path, max_length=100)
    length = int(re.search(r"Pass data.max_length=(\d+)", str(caught.value))[1])
    assert len(run(path, max_length=length).train.examples) == 4


def test_a_row_that_the_template_refuses_is_a_bad_row(run, save):
    twice = {"messages": [turn("user", "a"), *chat("b", "c")["messages"]]}
    path, gemma = save("a.jsonl", [ROWS[0], twice]), family_tokenizer("gemma3")
    with pytest.raises(DataError, match=r"a.jsonl, line 2: .*roles must alternate.*skip_bad_rows"):
        run(path, gemma, eval_fraction=0)
    assert len(run(path, gemma, eval_fraction=0, skip_bad_rows=True).train.examples) == 1


def test_the_tool_template_is_saved_with_the_tokenizer_also_on_reuse(run, save, tmp_path):
    row = {"messages": [turn("user", "a"), turn("assistant", "", tool_calls=[call()])]}
    path = save("a.jsonl", [row | {"tools": [WEATHER]}])
    for _ in range(2):
        data = run(path)
        tokenizer, (example,) = data.tokenizer, data.train.examples
        tokenizer.save_pretrained(tmp_path / "model")
        text = load_tokenizer(tmp_path / "model").apply_chat_template(
            row["messages"], tools=[WEATHER], tokenize=False
        )
        assert "Today's weather." in text
        assert text == tokenizer.decode(example.ids) + "\n"


@pytest.mark.parametrize("family", [None, "llama3"])
def test_plain_text_fills_its_rows_and_every_token_is_trained_once(family, run, save):
    tokenizer = family_tokenizer(family)
    train = run(save("a.txt", PLAY), tokenizer, eval_fraction=0, max_length=64).train
    examples = list(train.examples)
    assert {len(example.ids) for example in examples[:-1]} == {64}
    trained = np.concatenate([example.ids[example.trained] for example in examples]).tolist()
    assert trained == tokenizer.encode(PLAY + tokenizer.eos_token)[1:]
    assert bool(tokenizer.chat_template) == bool(family)
    if family:
        assert {example.ids[0] for example in examples} == {tokenizer.bos_token_id}
    start = tokenizer.decode(examples[200].ids[2:4]).strip("\ufffd")
    assert start in "".join(record["text"] for record in train.records[train.record_of[200] :][:2])


def test_documents_are_joined_with_an_end_between_them(run, save, tokenizer):
    texts = ["One.", "word " * 100_000, "Three."]
    path = save("a.jsonl", [{"text": text} for text in texts])
    examples = run(path, eval_fraction=0).train.examples
    ids = np.concatenate([examples[0].ids[:1], *(example.ids[1:] for example in examples)])
    assert tokenizer.decode(ids) == "".join(text + "<|im_end|>" for text in texts)


def test_held_out_text_is_a_few_stretches_that_training_never_sees(run, save, tokenizer):
    data = run(save("a.txt", PLAY), eval_fraction=0.25, max_length=64)

    def speakers(split):
        ids = np.concatenate([example.ids[1:] for example in split.examples])
        return {int(number) for number in re.findall(r"(\d+):\n", tokenizer.decode(ids))}

    held_out, training = speakers(data.eval), speakers(data.train)
    assert held_out | training == set(range(1500))
    assert not held_out & training
    assert 300 < len(held_out) < 450
    assert sum(number - 1 not in held_out for number in held_out) <= 6


def test_a_tokenizer_is_trained_on_the_training_part_only(run, save, store):
    path = save("a.jsonl", ROWS)
    texts, key = training_texts(DataConfig(path=path), store)
    train = run(path).train
    assert list(texts) == [turn["content"] for row in train.records for turn in row["messages"]]
    assert key == train.records_key


def test_another_file_is_taken_whole_with_the_datas_columns_or_its_own(save, tokenizer, store):
    cfg = DataConfig(path="other.xlsx", subset="FAQ", columns={"output": "Antwort"})
    assert len(prepare_file(save("a.jsonl", ROWS), cfg, tokenizer, store)[1].examples) == 50
    assert prepare_file(save("a.txt", "Some text."), cfg, tokenizer, store)[1].examples
    assert prepare_file(save("a.csv", "question,Antwort\na,b"), cfg, tokenizer, store)[1].examples


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("chat/openai_drone_tools.jsonl", 103),
        ("chat/openai_toy_chat.jsonl", 5),
        ("chat/sharegpt.json", 500),
        ("chat/sharegpt_tools.json", 300),
        ("dolly/train.jsonl", 1000),
        ("dolly/valid.jsonl", 500),
        ("shakespeare.txt", None),
    ],
)
def test_public_data_needs_only_its_path(name, rows, run, shared_data, hub_model):
    tokenizer = load_tokenizer(hub_model(weights=False))
    data = run(str(shared_data / name), tokenizer)
    records = [*data.train.records, *data.eval.records]
    if rows:
        assert len(records) == rows
    else:
        assert (
            sum(len(record["text"]) for record in records)
            == Path(shared_data / name).stat().st_size
        )
    for split in (data.train, data.eval):
        assert len(split.examples)
        assert all(example.trained.any() and not example.trained[0] for example in split.examples)


def labelled(sizes, word="text"):
    return [
        {"text": f"{word} {at} {n}", "label": label}
        for at, (label, size) in enumerate(sizes.items())
        for n in range(size)
    ]


def answers(records):
    return Counter(record["messages"][-1]["content"] for record in records)


def test_the_split_and_the_sample_cover_the_labels_of_a_sorted_file(run, save):
    sizes = {f"kind{n}": 10 for n in range(30)}
    data = run(save("a.jsonl", labelled(sizes | {"lone": 1})))
    assert set(answers(data.train.records)) == {*sizes, "lone"}
    assert set(answers(data.eval.records)) == set(sizes)
    assert data.held_back == len(data.eval.records)


def test_rare_labels_skew_neither_the_split_nor_the_sample(run, save):
    path = save("a.jsonl", labelled({"common": 390} | {f"rare{n}": 5 for n in range(122)}))
    held_out = run(path).eval.records
    assert answers(held_out)["common"] / len(held_out) == pytest.approx(0.39, abs=0.07)
    data = run(path, eval_fraction=0)
    assert (len(data.train.records), data.held_back) == (1000, 0)
    assert answers(data.train.records[at] for at in data.train.sample(100))["common"] == 39


def test_spellings_of_a_label_are_merged_in_all_parts(run, save, capsys):
    sizes = {"ask_refund": 5, "Ask_refund": 2, "ask refund": 1, "1": 3, "1.0": 1, "-1": 2}
    test = labelled({"ASK REFUND": 9, "1.0": 1}, "test")
    data = run(save("a.jsonl", labelled(sizes)), test_path=save("b.jsonl", test), eval_fraction=0)
    assert answers(data.train.records) == {"ask_refund": 8, "1": 4, "-1": 2}
    assert answers(data.test.records) == {"ask_refund": 9, "1": 1}
    assert "'Ask_refund' and 'ask refund' into 'ask_refund'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "merged"),
    [
        (['["a b", "c"]', '["a b"]', '["c", "A_B"]'], ['["a b", "c"]', '["a b"]', '["c", "a b"]']),
        (["<think>no</think>No", "no", "no", "x"], ["<think>no</think>no", "no", "no", "x"]),
        (["A", "A-", "A+", "1-2", "12", "1.1", "1.10", "01", "1", "C", "C#", "x 1", "x -1"], None),
        (['{"a": "b c"}', '{"a": "B c"}'], None),
    ],
)
def test_only_case_and_spacing_are_merged(given, merged):
    records = [chat("q", answer) for answer in given]
    spellings = spellings_of(records * 2, labelled=False)
    assert answers(map(spellings.record, records)) == Counter(merged or given)


def test_labels_that_training_lacks_are_counted(run, save, capsys):
    path = save("a.jsonl", labelled({"a": 10, "b": 10}))
    data = run(path, test_path=save("b.jsonl", labelled({"a": 9, "c": 4}, "test")))
    assert "4 of 13 test rows have a label that training lacks: 'c' (4)" in capsys.readouterr().err
    assert len(data.test.records) == 13
    with pytest.raises(DataError, match=r"c.jsonl: every test row has a label .*'-1' \(5\)"):
        run(path, test_path=save("c.jsonl", labelled({-1: 5}, "test")))


def test_no_row_is_scored_that_was_trained_on_or_chose_the_file(run, save, capsys):
    path, held_out = save("a.jsonl", ROWS[:30]), save("b.jsonl", ROWS[28:40])
    test = save("c.jsonl", [chat("question  3?", "Another."), ROWS[4], *ROWS[37:]])
    data = run(path, eval_path=held_out, test_path=test)
    assert [list(x.records) for x in (data.train, data.eval, data.test)] == [
        ROWS[:30],
        ROWS[30:40],
        ROWS[40:],
    ]
    said = capsys.readouterr().err
    assert all(f"{x} rows left out" in said for x in ("2 of 12 held-out", "2 of 15 test"))
    assert run(path, eval_path=held_out, test_path=held_out).test is None
    assert list(run(path, test_path=test, eval_fraction=0.9).test.records) == ROWS[37:]
    with pytest.raises(DataError, match=r"every test row is in a.jsonl too.*data.test_path"):
        run(path, test_path=path)


def test_rows_with_one_and_the_same_prompt_differ_by_their_answers(run, save):
    poems = [chat("A poem, please.", f"Poem {n}") for n in range(6)]
    data = run(save("a.jsonl", poems[:4]), eval_path=save("b.jsonl", poems[3:]))
    assert list(data.eval.records) == poems[4:]


def taught(save, tokenizer, store, rows, replies, **keys):
    def answer(records, replacing):
        said = iter(replies)

        def change(record):
            asked, *own = record["messages"]
            return record if own else chat(asked["content"], next(said))

        return rewritten(records, change, replies, store)

    cfg = DataConfig(save("a.jsonl", rows), eval_fraction=0, **keys)
    return prepare(cfg, tokenizer, store, needs=Needs(answer=answer))


def test_a_label_that_only_the_teacher_gives_is_neither_learnt_nor_valid(save, tokenizer, store):
    test = [*labelled({"c": 1}, "test"), {"text": "text 2 0", "label": "a"}]
    rows, replies = labelled({"a": 3, "b": 3, "": 9}), ["A", "c", *["made up"] * 6]
    data = taught(save, tokenizer, store, rows, replies, test_path=save("b.jsonl", test))
    assert task_of(data.train).answers == answers(data.train.records) == {"a": 4, "b": 3, "c": 1}
    assert len(data.test.records) == 2


def test_the_users_answers_and_not_the_teachers_choose_the_scorer(save, tokenizer, store):
    rows = [{"question": f"q{n}", "answer": json.dumps({"n": n}) * (n < 3)} for n in range(30)]
    data = taught(save, tokenizer, store, rows, ["Yes", "No"] * 15)
    assert (len(data.train.records), task_of(data.train).kind) == (30, "json")


def test_a_search_on_few_rows_chooses_by_phrasings_that_it_never_trained_on(save, tokenizer, store):
    verbs = [first + second for first in "abcdefgh" for second in "klmno"]
    rows = [chat(f"{verb} unit {n}", f"{verb} {n}") for verb in verbs for n in range(3)]
    paths = {"path": save("a.jsonl", rows), "eval_path": save("b.jsonl", ROWS)}
    data = prepare(DataConfig(**paths), tokenizer, store, needs=Needs(validation=True))
    trained, asked = (
        {row["messages"][0]["content"][:2] for row in part.records}
        for part in (data.train, data.eval)
    )
    assert len(asked) == 8 and trained == set(verbs) - asked


@pytest.mark.parametrize("count", [120, 3000])
def test_a_searchs_test_rows_are_those_that_another_run_holds_out(count, save, tokenizer, store):
    cfg = DataConfig(save("a.jsonl", [chat(f"Row {n}?", f"Answer {n}.") for n in range(count)]))
    searched = prepare(cfg, tokenizer, store, needs=Needs(validation=True))
    assert list(searched.test.records) == list(prepare(cfg, tokenizer, store).eval.records)


def test_a_split_column_gives_the_three_parts(save, run):
    parts = ["train"] * 6 + ["dev"] * 2 + ["test"] * 3
    rows = [{"question": f"q{n}", "answer": f"a{n}", "split": x} for n, x in enumerate(parts)]
    data = run(save("a.jsonl", rows))
    assert [len(part.records) for part in (data.train, data.eval, data.test)] == [6, 2, 3]


def test_no_label_is_held_out_whole_where_its_rows_share_a_wording(save, store):
    rows = [
        {"text": f"{word} {at}", "label": word} for word in ("red", "big", "old") for at in range(4)
    ]
    path = save("rows.jsonl", rows)
    parts = divide(DataConfig(str(path)), store, Needs(validation=True)).rows
    assert len(set(parts["training"].answers)) == 3 and len(parts["held-out"])


def test_unlabelled_rows_are_asked_in_the_columns_of_the_others(save, store):
    lines = [f"Order {at} is late,It has not come after {at} days of waiting" for at in range(40)]
    labelled = [f"{line},{'ab'[at % 2]}" for at, line in enumerate(lines[:30])]
    path = save("rows.csv", "\n".join(["subject,body,label", *labelled]))
    more = save("more.csv", "\n".join(["subject,body", *lines[30:]]))
    rows = divide(DataConfig(path, unlabelled=more, eval_fraction=0), store, Needs(unanswered=True))
    asked = [x["messages"][0]["content"] for x in rows.rows["training"].mapped()]
    assert "Order 29 is late" in asked[29] and asked[39] == asked[29].replace("29", "39")
