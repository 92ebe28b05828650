import json

import pytest
import torch

from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.data.prepare import prepare
from cogexp.making.export.splitting import AWKWARD
from cogexp.making.export.stage import export
from cogexp.making.prune.rows import Augmenter, Pieces
from cogexp.making.prune.vocabulary import retokenized, trimmed, used_in
from cogexp.models.parts import ids_in, keep_tokens
from cogexp.models.tokenizer import load_tokenizer
from tests.making.export.models import byte_level, from_pieces, random_model, save, train_pieces
from tests.making.export.test_tokenizers import LLAMA3
from tests.tiny import tiny_tokenizer

TOKENIZERS = {
    "gpt2": lambda _: tiny_tokenizer(),
    "llama3": lambda _: byte_level(LLAMA3, ignore_merges=True),
    "sentencepiece": lambda folder: from_pieces(train_pieces(folder), "each"),
}
TASK = "The answer to the question is the capital: move_units 1,000 things."


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_any_text_still_encodes_and_llama_cpp_splits_it_alike(kind, tmp_path):
    full = TOKENIZERS[kind](tmp_path)
    small = trimmed(full, set(full.encode(TASK)), common=20)
    assert len(small) < len(full) - 50
    assert small.tokenize(TASK) == full.tokenize(TASK)
    for text in (*AWKWARD, "Zbigniew Brzeziński bokked 龍"):
        assert small.decode(small.encode(text)) == full.decode(full.encode(text))
    model, ids = random_model("llama", len(full)), ids_in(small, full)
    before = model(torch.tensor([full.encode(TASK)])).logits[..., ids]
    after = keep_tokens(model, ids)(torch.tensor([small.encode(TASK)])).logits
    torch.testing.assert_close(after, before)
    folder = save(tmp_path / "small", model, small)
    assert load_tokenizer(folder).encode(TASK) == small.encode(TASK)
    assert export(folder, kind, QuantizingConfig(), Store(tmp_path / "store")).path.exists()


def chat(asked, answer):
    return {
        "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    }


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("row", [chat, lambda *texts: {"text": " ".join(texts)}])
def test_held_out_rows_are_split_as_the_trimmed_tokenizer_would(kind, row, tmp_path):
    full, store = TOKENIZERS[kind](tmp_path), Store(tmp_path / "store")
    held_out = row(f"They'll say that 龍 {full.eos_token} nobody", "would have known  which game.")
    for name, record in (("a", row(TASK, TASK)), ("b", held_out)):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(record))
    cfg = DataConfig(str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl"))
    data = prepare(cfg, full, store)
    small = trimmed(data.tokenizer, used_in(data.train), common=0)
    (made,) = retokenized(data, data.tokenizer, small).eval.examples
    (wanted,) = prepare(cfg, small, store).eval.examples
    assert len(wanted.ids) > data.eval.max_tokens
    kept = slice(None if row is chat else data.eval.max_tokens)
    assert made.ids.tolist() == wanted.ids[kept].tolist()
    assert made.trained.tolist() == wanted.trained[kept].tolist()


def test_copied_names_and_numbers_change_on_both_sides_and_nothing_else_in_an_answer():
    names = "Ada", "Bruno", "Chidi", "Dalia", "Emeka", "Fumi"
    rows = [
        chat(f"Table for {10 + n}, please, name {name}", json.dumps({"name": name, "n": 10 + n}))
        for n, name in enumerate(names)
    ]
    augmenter = Augmenter(rows, tiny_tokenizer(), has_labels=False)
    varied = [x["messages"] for x in map(augmenter.vary, rows * 10) if x]
    answers = [json.loads(answer["content"]) for _, answer in varied]
    for (asked, _), answer in zip(varied, answers, strict=True):
        assert f" {answer['n']}, " in asked["content"]
        assert asked["content"].endswith(f"name {answer['name']}")
    assert len({answer["name"] for answer in answers}) > 20
    assert any("please" not in asked["content"] for asked, _ in varied)


def test_a_name_from_outside_the_sample_is_swapped_too():
    sample = [chat(f"book for {name}", f"book {name}") for name in ("Ada", "Bruno", "Chidi")]
    augmenter = Augmenter(sample, tiny_tokenizer(), has_labels=False)
    assert augmenter.copied_in(chat("book for Dalia at 9", "book Dalia 9")) == ["9", "Dalia"]


def test_made_up_names_use_tokens_that_no_real_word_has():
    small, row = tiny_tokenizer(), chat("book for Ada", "Ada")
    augmenter = Augmenter([row], tiny_tokenizer(), has_labels=False)
    small.add_tokens([" Zqx", "qqz"])
    pieces = Pieces(small)
    varied = [x["messages"] for seed in range(4000) if (x := augmenter.vary(row, seed, pieces))]
    names = {answer["content"] for _, answer in varied}
    assert all(asked["content"].endswith(answer["content"]) for asked, answer in varied)
    assert all(name.istitle() for name in names)
    assert any(x.startswith("Zqx") for x in names) and any(x.endswith("qqz") for x in names)


def test_a_label_never_changes():
    rows = [chat(f"rating {n} from somebody", str(n)) for n in range(5)]
    augmenter = Augmenter(rows, tiny_tokenizer(), has_labels=True)
    pairs = [(row, varied) for row in rows * 20 if (varied := augmenter.vary(row))]
    assert pairs and all(row["messages"][1] == varied["messages"][1] for row, varied in pairs)


def test_words_of_a_question_are_dropped_and_replaced():
    rows = [chat("can we do it at 9 or so", "yes")]
    augmenter = Augmenter(rows, tiny_tokenizer(), has_labels=True)
    varied = [x["messages"][0]["content"].split(" ") for x in map(augmenter.vary, rows * 99) if x]
    assert all("9" in words and "" not in words[:-1] for words in varied)
    assert any(len(words) < 8 for words in varied)
    assert len({word for words in varied for word in words}) > 20
