import json

import datasets
import pytest

from cogexp.core.config.data import DataConfig
from cogexp.data.prepare import prepare
from tests.data.samples import chat, read, refusal

A, B, C = chat("a", "1"), chat("b", "2"), chat("c", "3")


def test_a_folder_is_its_data_files_in_any_format(save, tmp_path):
    save("data/1.jsonl", [A])
    save("data/deeper/2.csv", "question,answer\nb,2\n")
    for name in ("README.md", ".hidden/x.txt", "~$lock.xlsx", "logo.png"):
        save(f"data/{name}", "not data")
    assert read(tmp_path / "data") == [A, B]
    assert read(tmp_path / "data/**/*.csv") == [B]


def test_a_folders_held_out_files_are_not_trained_on(save, tmp_path, tokenizer, store, capsys):
    for name, row in (("train-1", A), ("valid", B), ("more", C)):
        save(f"data/{name}.jsonl", [row])
    data = prepare(DataConfig(path=str(tmp_path / "data"), eval_split="dev"), tokenizer, store)
    assert (list(data.train.records), list(data.eval.records)) == ([C, A], [B])
    assert "Not in the train split, so left out: valid.jsonl" in capsys.readouterr().err
    assert "has no split test" in refusal(tmp_path / "data", split="test")


def test_the_held_out_split_is_left_out_also_where_no_file_is_named_train(save, tmp_path):
    save("data/all.jsonl", [A])
    save("data/valid.jsonl", [B])
    assert read(tmp_path / "data", eval_split="valid") == [A]


def test_text_and_chats_do_not_mix_unseen(save, tmp_path):
    save("data/a.jsonl", [A])
    save("data/notes.txt", "Some notes.")
    assert "notes.txt, line 1: plain text and questions" in refusal(tmp_path / "data")


def test_a_name_with_brackets_is_a_file_before_it_is_a_glob(save):
    assert read(save("données [2].jsonl", [A])) == [A]


def test_a_missing_path_is_named_with_the_nearest_one(save, tmp_path):
    path = save("train.jsonl", [A])
    assert f"no such file or folder. Did you mean {path}?" in refusal(tmp_path / "trian.jsonl")
    assert "no such file" in refusal("nowhere/train.csv")
    assert "No file matches" in refusal(tmp_path / "*.csv")
    assert "is one file" in refusal(path, split="test")
    assert "no subsets" in refusal(path, subset="en")


def test_save_to_disk_folders(tmp_path, tokenizer, store):
    splits = {"train": [A, B], "validation": [C]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "all")
    assert read(tmp_path / "all") == read(tmp_path / "all/train") == [A, B]
    cfg = DataConfig(path=str(tmp_path / "all"), eval_split="validation")
    assert list(prepare(cfg, tokenizer, store).eval.records) == [C]
    assert "It has: train, validation" in refusal(tmp_path / "all", split="test")


@pytest.fixture
def hub(save, tmp_path, monkeypatch):
    """The real `load_dataset`, given a local repository in place of the hub's."""
    files = {"en": {"train": [A], "test": [B]}, "fr": {"train": [C]}}
    configs = [
        {
            "config_name": subset,
            "data_files": [
                {"split": split, "path": f"{subset}/{split}.jsonl"} for split in files[subset]
            ],
        }
        for subset in files
    ]
    save("hub/some/set/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for subset, splits in files.items():
        for split, rows in splits.items():
            save(f"hub/some/set/{subset}/{split}.jsonl", rows)
    load = datasets.load_dataset

    def from_folder(name, *arguments, **options):
        folder = str(tmp_path / "hub" / name)
        return load(folder, *arguments, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("hub")
def test_a_hub_id_with_subset_and_split(tokenizer, store):
    assert read("some/set", subset="en", split="test") == [B]
    for subset, expected in (("en", [A]), ("fr", [C])):
        data = prepare(DataConfig(path="some/set", subset=subset), tokenizer, store)
        assert list(data.train.records) == expected
    assert "choose a subset with data.subset" in refusal("some/set")
    assert "'fr'" in refusal("some/set", subset="de")
    assert "Hub did not provide it" in refusal("some/other")
