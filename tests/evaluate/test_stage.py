import json
import math
from dataclasses import replace

import pytest
import torch

from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError, DataError
from cogexp.core.results import NO_CALL, TOOL_STEPS, RunResult, read_result, write_result
from cogexp.core.store import Store
from cogexp.data.examples import Data
from cogexp.data.prepare import prepare, prepare_file
from cogexp.evaluate import score
from cogexp.evaluate.rows import sample_of
from cogexp.flows.examiner import Examiner, check_scoring
from cogexp.runtime.llama.files import GgufFile
from tests.doctor.faults import edit
from tests.evaluate.pupil import CHATS, ORDERS, TEMPLATE, calls, chat, order, says, write_lines


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def split_of(pupil, store, tmp_path):
    def make(records, **keys):
        path = str(write_lines(tmp_path / "rows.jsonl", records))
        return prepare_file(path, DataConfig(**keys), pupil.tokenizer, store)[1]

    return make


@pytest.fixture
def examiner(pupil, store):
    return lambda split, cfg: Examiner(
        Data(split, split, None), pupil.tokenizer, DataConfig(), cfg, store
    )


@pytest.fixture
def scoring_key(examiner):
    return lambda split, cfg: examiner(split, cfg).key


@pytest.fixture
def scores(pupil, examiner):
    def run(split, file=pupil.f16, **keys):
        return examiner(split, ScoringConfig(**keys)).score(file, pupil.f16)

    return run


@pytest.fixture
def measured(monkeypatch):
    """The labels of the files that were given to llama.cpp."""
    labels, measure = [], score.measure
    monkeypatch.setattr(
        score, "measure", lambda w, label: labels.append(label) or measure(w, label)
    )
    return labels


def counted(result, metric="tool_accuracy"):
    """How many rows are right, and of how many."""
    found = result.scores[metric]
    return round(found.value * found.n), found.n


def test_losses_are_those_of_transformers_on_the_trained_tokens(pupil, split_of, scores):
    answers = ["The answer is this.", "Nobody would have known the capital of the country."]
    rows = [
        {"messages": [says(f"what is {n}?", "user"), says(answers[n % 2])] * (1 + n % 3)}
        for n in range(19)
    ]
    split = split_of(rows)
    result, lines = scores(split)
    losses = []
    for example in split.examples:
        ids = torch.tensor(example.ids.tolist())
        labels = ids.where(torch.tensor(example.trained), -100)
        losses.append(pupil.model(ids[None], labels=labels[None]).loss.item())
    counts = [int(example.trained.sum()) for example in split.examples]
    assert [line.loss for line in lines] == pytest.approx(losses, rel=3e-3)
    assert [(line.id, line.tokens) for line in lines] == [(str(n), counts[n]) for n in range(19)]
    mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert result.eval_loss == pytest.approx(mean, rel=3e-3)
    assert result.perplexity == pytest.approx(math.exp(result.eval_loss))
    assert (result.kld, result.top1_agreement, result.failures) == (0, 1, {})
    assert [line.reply is not None for line in lines] == [True] * 19
    assert (lines[1].prompt, lines[1].expected) == ("what is 1?", answers[1])
    assert result.tokens_per_s > 0
    assert result.bytes == pupil.f16.path.stat().st_size


def test_calls_written_as_json_are_judged(split_of, scores):
    result, lines = scores(split_of([*ORDERS, order("attack", "attack_unit", target_id=46)]))
    assert [line.correct for line in lines] == [True, True, False]
    assert lines[2].reply == '{"tool": "attack_unit", "args": {"target_id": 45}}'
    assert lines[2].reason == 'attack_unit: "target_id" is 45, not 46'
    assert (counted(result), counted(result, "valid_json")) == ((2, 3), (3, 3))


def test_every_turn_of_a_chat_with_tools_is_judged_step_by_step(split_of, scores, tmp_path):
    others = [
        chat("go 7", says("No.")),
        chat("hello", calls(("move", {"x": 7}))),
        chat("tower", calls(("build", {"what": "wall"}))),
        chat("go 7", calls(("build", {"what": "wall"}))),
    ]
    result, lines = scores(split_of(CHATS + others), grammar=True)
    assert {line.id: line.failed_step for line in lines} == {
        **dict.fromkeys(["0", "1", "1.1", "2", "3", "4"]),
        "5": "rightly_no_call",
        "6": "valid_json",
        "7": "valid_schema",
        "8": "right_tool",
    }
    assert [(line.id, line.prompt) for line in lines[1:3]] == [("1", "ok"), ("1.1", "farm")]
    assert lines[2].loss is None
    steps = {name: counted(result, name) for name in (*TOOL_STEPS, NO_CALL)}
    assert steps == {
        "valid_json": (6, 7),
        "known_tool": (6, 7),
        "valid_schema": (5, 7),
        "right_tool": (4, 7),
        "right_arguments": (4, 7),
        "rightly_no_call": (2, 3),
    }
    assert counted(result) == (6, 10)
    assert [line.correct_grammar for line in lines[:5]] == [True] * 5
    assert "tower" in lines[8].reply
    assert "tower" not in lines[8].grammar_reply
    write_result(tmp_path, RunResult(quants=[result]))
    assert read_result(tmp_path).quants == [result]


def test_a_turn_that_max_length_cut_off_is_still_judged(split_of, scores):
    whole = len(split_of([CHATS[1]]).examples[0].ids)
    _, lines = scores(split_of([CHATS[1]], max_length=whole - 16))
    assert [(line.id, line.correct) for line in lines] == [("0", True), ("0.1", True)]


def test_rows_that_gave_no_example_are_asked_and_those_beyond_the_context_are_wrong(
    split_of, scores, capsys
):
    fits = len(split_of([CHATS[0]]).examples[0].ids)
    rows = [chat("go " * 5000, calls(("move", {"x": 7}))), CHATS[0], CHATS[1]]
    rows.insert(2, chat("go 7" + " " * 200, says("No.")))
    split = split_of(rows, max_length=fits)
    result, lines = scores(split)
    assert [(x.id, x.loss is not None, x.reply is not None) for x in lines] == [
        ("0", False, False),
        ("1", True, True),
        ("2", False, True),
        ("3", True, True),
        ("3.1", False, True),
    ]
    assert (lines[0].correct, result.failures) == (False, {"too_long": 1})
    assert counted(result) == (3 + lines[2].correct, 5)
    assert "1 of 5 rows cannot be asked of F16, and count as wrong" in capsys.readouterr().err


def test_a_row_beyond_the_context_is_never_given_to_the_model(split_of, scores):
    rows = [chat("go " * 5000, calls(("move", {"x": 7}))), CHATS[0]]
    result, lines = scores(split_of(rows, max_length=99_999))
    assert ([x.loss is None for x in lines], counted(result)) == ([True, False], (1, 2))


def test_a_file_is_asked_with_its_own_template_and_unreadable_calls_are_wrong(
    pupil, split_of, scores, tmp_path
):
    def scored_with(name, template):
        path = edit(pupil.f16.path, tmp_path / name, {"tokenizer.chat_template": template})
        return scores(split_of(CHATS), GgufFile(path, name, "F16"))[0]

    odd = scored_with("odd", TEMPLATE.replace('{"name": "', "").replace('"args": ', "with "))
    assert (counted(odd), odd.failures) == ((0, 6), {"unreadable_calls": 6})
    refusal = "{% if messages[0].content == 'both' %}{{ raise_exception('no') }}{% endif %}"
    picky = scored_with("picky", refusal + TEMPLATE)
    assert (counted(picky), picky.failures) == ((5, 6), {"template_refusal": 1})


def test_runs_on_the_same_rows_share_keys_and_ids_whatever_their_settings(pupil, store, tmp_path):
    def rows(name, count, answer="is it"):
        made = [
            {"prompt": f"what is {name} {n}? " * (1 + n % 9), "completion": f"{n} {answer}. " * 20}
            for n in range(count)
        ]
        return str(write_lines(tmp_path / f"{name}.jsonl", made))

    def asked(**keys):
        cfg = DataConfig(**paths | keys)
        data = prepare(cfg, pupil.tokenizer, store)
        made = Examiner(data, data.tokenizer, cfg, ScoringConfig(), store)
        return made.key, made.test_key, [row.line.id for row in made._papers["eval"].rows]

    paths = {"path": rows("a", 9), "eval_path": rows("b", 400), "test_path": rows("c", 9)}
    usual = asked()
    assert 128 < len(usual[2]) < 400
    assert asked(system="Answer briefly. " * 99) == asked(max_length=170) == usual
    other = asked(test_path=rows("c", 9, "is not"))
    assert (other[0] == usual[0], other[1] == usual[1]) == (True, False)
    assert asked(test_path=None)[1] is None


def test_the_sample_has_each_label_at_its_share(split_of):
    labels = ["common"] * 400 + [f"rare {n // 2}" for n in range(600)]
    split = split_of([{"text": f"row {n}", "label": x} for n, x in enumerate(labels)])
    assert sum(at < 400 for at in sample_of(split, 200)) == 80


def test_the_reference_is_scored_once_and_only_what_matters_scores_anew(
    pupil, split_of, scores, measured, scoring_key
):
    split = split_of(CHATS)
    result, lines = scores(split, pupil.q4)
    assert 0 < result.kld < 0.1
    assert {(x.level, x.method) for x in [result, *lines]} == {("Q4_0", "plain")}
    assert scores(split)[0].kld == 0
    assert scores(split, pupil.q4, threads=2) == (result, lines)
    assert measured == ["F16", "Q4_0"]
    sample, few = scores(split, max_examples=2)
    assert (measured[2:], sample.examples) == (["F16"], 2)
    assert {line.id for line in few} < {line.id for line in lines}
    keys = {scoring_key(split, ScoringConfig(max_examples=n)) for n in (2, 5, 128)}
    assert len(keys) == 2


def test_a_collapsed_file_gives_a_result(split_of, scores, collapsed, story):
    result, lines = scores(split_of(CHATS), collapsed, text=str(story), text_chunks=1, grammar=True)
    assert (result.eval_loss, result.kld, result.text.perplexity) == (None, None, None)
    assert (counted(result), result.top1_agreement) == ((0, 6), 0)
    assert {line.reason for line in lines} == {"the model's logits are not numbers"}


def test_plain_text_is_scored_and_continued(split_of, scores, story):
    split = split_of([{"text": story.read_text()}], max_length=64)
    result, lines = scores(split, max_examples=18)
    assert result.examples == len(lines) == 18
    assert [line.reply is not None for line in lines] == [True] * 16 + [False] * 2
    assert lines[0].prompt + lines[0].expected in story.read_text()


def test_a_suite_and_a_text_are_scored_without_any_held_out_data(
    pupil, scores, store, story, tmp_path
):
    path = str(write_lines(tmp_path / "cases.jsonl", CHATS))
    empty = prepare(DataConfig(path=path, eval_fraction=0), pupil.tokenizer, store).eval
    assert scores(empty)[1] == []
    result, lines = scores(empty, pupil.q4, tools=path, text=str(story), text_chunks=2)
    assert (result.eval_loss, counted(result)[1], result.text.tokens) == (None, 6, 510)
    assert result.text.kld > 0
    assert [line.id for line in lines[:3]] == ["tools:1.1", "tools:2.1", "tools:2.2"]


def test_a_suite_replaces_the_held_out_calls_and_is_part_of_the_key(
    split_of, scores, tmp_path, scoring_key
):
    split, path = split_of(ORDERS), tmp_path / "cases.jsonl"
    cfg = ScoringConfig(tools=str(write_lines(path, CHATS[:1])))
    key = scoring_key(split, cfg)
    result, lines = scores(split, tools=cfg.tools)
    assert [line.correct for line in lines] == [None, None, True]
    assert result.examples == 2
    write_lines(path, [chat("go 7", calls(("move", {"x": 8})))])
    assert counted(scores(split, tools=cfg.tools)[0]) == (0, 1)
    assert key != scoring_key(split, cfg) != scoring_key(split, replace(cfg, tools=None))


def test_the_key_follows_the_order_of_a_tools_keys_and_the_build(split_of, tmp_path, scoring_key):
    def key(names):
        schema = {"properties": {name: {} for name in names}}
        tools = [{"type": "function", "function": {"name": "move", "parameters": schema}}]
        path = write_lines(tmp_path / "cases.jsonl", [{**CHATS[0], "tools": tools}])
        return scoring_key(split_of(ORDERS), ScoringConfig(tools=str(path)))

    assert key("xy") == key("xy") != key("yx")
    assert "cpu" in score.llama_backends()


def test_cases_that_list_no_tools_get_a_warning(tmp_path, capsys):
    for case, warned in [(CHATS[0], False), ({"messages": CHATS[0]["messages"]}, True)]:
        check_scoring(ScoringConfig(tools=str(write_lines(tmp_path / "cases.jsonl", [case]))))
        assert ("gguf_eval.mcp" in capsys.readouterr().err) == warned


def test_bad_settings_are_found_before_training(tmp_path):
    with pytest.raises(ConfigError, match="gpu_layers=all must be auto"):
        ScoringConfig(gpu_layers="all")
    with pytest.raises(ConfigError, match=r"gguf_eval\.tools"):
        check_scoring(ScoringConfig(mcp="tools.json"))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes(b"a " * 100_000 + b"caf\xe9")
    (tmp_path / "plain.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    for key, name, message in [
        ("text", "absent.txt", "no such text"),
        ("text", "empty.txt", "is empty"),
        ("text", "latin.txt", "not UTF-8"),
        ("tools", "absent.jsonl", "no such file"),
        ("tools", "plain.jsonl", "no tool cases"),
    ]:
        with pytest.raises(DataError, match=message):
            check_scoring(ScoringConfig(**{key: str(tmp_path / name)}))
