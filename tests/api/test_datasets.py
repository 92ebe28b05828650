"""The Python API tokenizes as a run does."""

import pytest
from datasets import Dataset
from torch.nn import Embedding
from torch.utils.data import DataLoader

from cogexp import create_instruction_dataset, prepare_dataset
from cogexp.api.inputs import LoaderBatches, read_examples
from cogexp.core.errors import DataError
from tests.tiny import tiny_tokenizer

END = "<|im_end|>"


def test_a_templates_special_tokens_are_tokens_and_those_in_its_fields_are_text():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    responses = [f"Say {END}", "<think>x</think>", "<think>x</think>y"]
    rows = create_instruction_dataset(
        [{"instruction": f"What is {END}?", "response": response} for response in responses],
        tokenizer,
        instruction_template="<|im_start|>{instruction}<|im_end|>{response}<|im_end|>",
    )
    served = tokenizer.apply_chat_template(
        [{"role": "user", "content": f"What is {END}?"}], return_dict=False
    )
    assert served.count(tokenizer.eos_token_id) == 1
    for row, response, tokens in zip(rows, responses, (1, 1, 3), strict=True):
        assert row["input_ids"][: len(served)] == served
        trained = row["labels"][len(served) :]
        assert tokenizer.decode(trained) == response + END
        assert sum(id in tokenizer.added_tokens_decoder for id in trained) == tokens


def test_plain_text_stays_text():
    tokenizer, text = tiny_tokenizer(), f"One {END} two."
    (ids,) = prepare_dataset(Dataset.from_dict({"text": [text]}), tokenizer)["input_ids"]
    assert tokenizer.decode(ids) == text + END
    assert ids.count(tokenizer.eos_token_id) == 1


def test_a_response_that_would_not_end_is_left_out(capsys):
    tokenizer = tiny_tokenizer()
    pairs = [{"instruction": "a", "response": response} for response in ("b", "c " * 100)]
    (row,) = create_instruction_dataset(pairs, tokenizer, 60)
    assert tokenizer.decode(row["input_ids"]).endswith("b" + END)
    assert "1 example left out" in capsys.readouterr().err
    with pytest.raises(DataError, match="Raise max_length to"):
        create_instruction_dataset(pairs[1:], tokenizer, 60)


@pytest.mark.parametrize("loader", [False, True])
def test_a_users_long_rows_keep_all_their_text_and_only_whole_answers(loader, capsys):
    ids = list(range(8))
    marks = ["11111111", "01100111", "00001111", "00011000"]
    rows = [
        {"input_ids": ids, "labels": [id if on == "1" else -100 for id, on in enumerate(mark)]}
        for mark in marks
    ]
    if loader:
        examples = next(LoaderBatches(DataLoader(rows, 4), 1, 5, 0, Embedding(8, 1)).from_step(0))
    else:
        examples = read_examples(rows, "rows", 5)
    assert [x.ids[x.trained].tolist() for x in examples] == [
        [1, 2, 3, 4],
        [5, 6, 7],
        [1, 2],
        [3, 4],
    ]
    assert max(len(x.ids) for x in examples) == 5
    assert "answers that do not end within max_seq_len=5" in capsys.readouterr().err
