import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.prepare import Needs, prepare, prepare_file, training_texts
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
        run(path, qwen, max_length=30).train,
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
    held_out = save("b.jsonl", [chat("a", "b"), chat("c", "other")])
    cfg = DataConfig(save("a.jsonl", rows), held_out, max_length=150, skip_bad_rows=True)
    train = prepare(cfg, tokenizer, store).train
    first = capsys.readouterr().err
    tokens = sum(len(example.ids) for example in train.examples)
    share = sum(example.trained.sum() for example in train.examples) / tokens
    assert re.search(rf"training +5 +4 +{tokens} +{share:.0%} +150 +1 +1\n", first)
    for fact in (
        "a.jsonl: 5 rows read, 1 duplicate, 1 blank row left out",
        "1 bad row skipped. The first is a.jsonl, line 4: the chat has no assistant turn",
        "special token's text, which is read as that token (first: a.jsonl, line 7: <|im_end|>)",
        "1 held-out row also in training, and 1 with a training row's prompt",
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


def test_the_split_and_the_sample_cover_the_labels_of_a_sorted_file(save, tokenizer, store):
    sizes = {"common": 300, **{f"rare{n}": 5 for n in range(10)}, "lone": 1}
    rows = [
        {"text": f"{label} {n}", "label": label}
        for label, size in sizes.items()
        for n in range(size)
    ]
    data = prepare(DataConfig(save("a.jsonl", rows)), tokenizer, store)

    def labels(records):
        return {record["messages"][-1]["content"] for record in records}

    assert labels(data.train.records) == set(sizes)
    assert labels(data.eval.records[at] for at in data.eval.sample(11)) == set(sizes) - {"lone"}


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
