from dataclasses import replace

import pytest

from cogexp.doctor import examined_file, templates
from cogexp.doctor.examine import examine
from cogexp.doctor.talk import QUESTIONS, Talk, defect
from cogexp.doctor.templates import FORMATS, Format
from cogexp.runtime.chat.renderer import TemplateError, render_chat
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.jobs import Reply
from tests.doctor.faults import LLAMA_3, TEMPLATE, edit


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_the_template_that_is_written_is_the_format_that_was_tried(form):
    turns = [{"role": "user", "content": "Why {}?"}, {"role": "assistant", "content": "So."}]
    prompt = form.prompt("Why {}?", "</s>")
    assert render_chat(form.template(), turns[:1], eos_token="</s>") == prompt
    whole = render_chat(form.template(), turns, None, False, eos_token="</s>")
    assert whole == f"{prompt}So.{form.closing('</s>')}"


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.mkdir('FOLDER') }}",
        "{{ 'a' * 1500000000 }}",
        "{{ 'a' * 100000 }}",
    ],
)
def test_a_template_reaches_no_files_and_little_memory(template, tmp_path):
    template = template.replace("FOLDER", str(tmp_path / "made"))
    with pytest.raises(TemplateError, match=r"unsafe|MemoryError|writes 100,000 characters"):
        run_in_child(probe.render, template, [("", "Hello")], {}, timeout=60)
    assert not (tmp_path / "made").exists()


def test_a_template_that_never_ends(talker, broken, monkeypatch):
    monkeypatch.setattr(examined_file, "_TEMPLATE_SECONDS", 1)
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    [finding] = examine(edit(talker, broken, {TEMPLATE: loops})).findings
    assert finding.cause == "wrong_chat_template" and "was stopped" in finding.evidence
    assert "ChatML" in finding.remedy


def test_a_foreign_template_shows_in_a_model_that_knows_none_of_the_answers(
    talker, broken, monkeypatch
):
    for question in QUESTIONS:
        monkeypatch.setitem(QUESTIONS, question, ("a word that it never says",))
    assert examine(talker).healthy
    [finding] = examine(edit(talker, broken, {TEMPLATE: LLAMA_3})).findings
    assert (finding.cause, finding.fault, finding.likely) == ("wrong_chat_template", True, True)
    assert "<|im_start|>" in finding.repair[TEMPLATE]


def test_a_template_that_suits_the_vocabulary_is_blamed_with_doubt(talker, broken, monkeypatch):
    # The talker's own format stands for a spelt-out one, in which a model still answers.
    monkeypatch.setattr(templates, "FORMATS", [replace(FORMATS[0], spelt_out=True)])
    monkeypatch.setattr(Format, "is_native", lambda self, special: False)
    [alpaca] = (form for form in FORMATS if form.name == "Alpaca")
    silencing = replace(alpaca, user="<|im_start|>" + alpaca.user).template()
    [finding] = examine(edit(talker, broken, {TEMPLATE: silencing})).findings
    assert (finding.cause, finding.likely) == ("wrong_chat_template", True)
    assert "the training failed" in finding.remedy


def reply(text, stop="end"):
    return Reply([hash(word) for word in text.split()], text, stop)


def test_a_model_that_answers_everything_with_one_call_convinces():
    call = reply('{"tool": "get_game_state", "args": {}}')
    assert Talk([""] * len(QUESTIONS), [call] * len(QUESTIONS)).convinces
    assert not Talk([""] * len(QUESTIONS), [reply("thou art the")] * len(QUESTIONS)).convinces


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" \n", "empty"),
        ("What is it? What is that?", "repeats"),
        ("Paris. [INST] And Rome", "markers"),
        ("\ufffd\ufffd\x01a", "not text"),
        ("it is so and " * 6, "loop"),
        ("<think> The user asks: What is it? Let me work that out step by step, from", None),
    ],
)
def test_defects_of_a_reply(text, words):
    found = defect(reply(text, "length"), "[INST] What is it? [/INST]", "What is it?")
    assert found is None if words is None else words in found
