"""No answer is trained without its end, and no held-out row is lost for its length."""

import re

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.prepare import Needs, prepare
from tests.data.samples import chat, trained_texts

LONG = "x" * 3000  # a token for each letter
ROWS = [chat("a", "b"), chat("c", LONG), chat(LONG, "d"), chat("e", "f", "g", LONG)]


def answers(data):
    texts = trained_texts(data.tokenizer, data.train.examples)
    assert all(text.endswith("<|im_end|>") for text in texts)
    return [text.removesuffix("<|im_end|>") for text in texts]


@pytest.mark.parametrize("context", [None, 8192])
def test_by_default_chats_are_whole(context, save, tokenizer, store, capsys):
    data = prepare(DataConfig(save("a.jsonl", ROWS), eval_fraction=0), tokenizer, store, context)
    assert answers(data) == ["b", LONG, "d", "f", LONG]
    assert "left out" not in capsys.readouterr().err


@pytest.mark.parametrize(("context", "length"), [(None, 1024), (8192, 1024), (256, 256)])
def test_by_default_plain_text_fills_rows_that_the_model_takes(
    context, length, save, tokenizer, store
):
    data = prepare(DataConfig(save("a.txt", LONG), eval_fraction=0), tokenizer, store, context)
    assert data.train.max_tokens == length


@pytest.mark.parametrize(
    ("max_length", "context", "limit"),
    [
        (500, None, "data.max_length=500"),
        (None, 500, "the 500 tokens"),
        (9000, 500, "the 500 tokens"),
    ],
)
def test_an_answer_that_would_not_end_is_left_out_and_counted(
    max_length, context, limit, save, tokenizer, store, capsys
):
    held_out = save("b.jsonl", [chat("h" + LONG, "h"), chat("i", "j")])
    test = save("c.jsonl", [chat("k" + LONG, "k")])
    cfg = DataConfig(save("a.jsonl", ROWS), held_out, test, max_length=max_length)
    data = prepare(cfg, tokenizer, store, context)
    assert answers(data) == ["b", "f"]
    said = capsys.readouterr().err
    assert re.search(f"3 training rows, .*{limit}.* are left out .first: a.jsonl, line 2", said)
    assert re.search(r"training +4 +2 .* 1 +2\n", said)
    assert list(data.eval.records) == [chat("h" + LONG, "h"), chat("i", "j")]
    assert list(data.eval.record_of) == [1]
    assert (list(data.test.records), len(data.test.examples)) == ([chat("k" + LONG, "k")], 0)


def test_a_pair_needs_both_its_answers_whole(save, tokenizer, store):
    rows = [{"prompt": "a", "chosen": good, "rejected": bad} for good, bad in ("bc", ("d", LONG))]
    cfg = DataConfig(save("a.jsonl", rows), eval_fraction=0, max_length=500)
    assert answers(prepare(cfg, tokenizer, store, needs=Needs(pairs=True))) == ["b"]


def test_advice_on_length_holds_at_once_and_respects_the_model(save, tokenizer, store, capsys):
    path = save("a.jsonl", [chat(*["word " * 40] * 30)])
    prepare(DataConfig(path, eval_fraction=0, max_length=1024), tokenizer, store)
    advised = int(re.search(r"Pass data.max_length=(\d+)", capsys.readouterr().err)[1])
    data = prepare(DataConfig(path, eval_fraction=0, max_length=advised), tokenizer, store)
    assert len(answers(data)) == 15
    for length in (None, 64, 22016):
        with pytest.raises(DataError, match=r"takes at most 128\. Shorten") as caught:
            prepare(DataConfig(path, eval_fraction=0, max_length=length), tokenizer, store, 128)
        assert "max_length" not in str(caught.value)
