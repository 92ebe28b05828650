"""Other services' and trainers' files are read as they are meant, or refused."""

import json
import re

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.prepare import prepare
from tests.data.families import family_tokenizer
from tests.data.samples import (
    PARAMETERS,
    WEATHER,
    call,
    chat,
    read,
    refusal,
    trained_texts,
    turn,
)

OSLO, RAIN = {"city": "Oslo"}, {"rain": True}
BRIEF = {"messages": [turn("system", "s"), *chat("a", "b")["messages"]]}
CALLING = {
    "messages": [
        turn("user", "a"),
        turn("assistant", "", reasoning_content="hm", tool_calls=[call()]),
        turn("tool", json.dumps(RAIN)),
        turn("assistant", "b"),
    ],
    "tools": [WEATHER],
}
CORRECTED = {
    "messages": [turn("user", "a"), turn("assistant", "x", weight=0), *chat("c", "b")["messages"]]
}
PAIR = chat("a", "b") | {"rejected": [turn("assistant", "z")]}
SHOUTED = json.loads(re.sub("object|string", lambda m: m[0].upper(), json.dumps(WEATHER)))


def gemini(role, *parts):
    return {"role": role, "parts": list(parts)}


def corrected(**flag):
    row = chat(*"axcb")
    row["messages"][1] |= flag
    return row


SPELLINGS = {
    "gemini": (
        {
            "systemInstruction": gemini("system", {"text": "s"}),
            "contents": [gemini("user", {"text": "a"}), gemini("model", {"text": "b"})],
        },
        BRIEF,
    ),
    "gemini tools": (
        {
            "contents": [
                gemini("user", {"text": "a"}),
                gemini(
                    "model",
                    {"text": "hm", "thought": True},
                    {"functionCall": {"name": "weather", "args": OSLO}},
                ),
                gemini("user", {"functionResponse": {"response": RAIN}}),
                gemini("model", {"text": "b"}),
            ],
            "tools": [{"functionDeclarations": [SHOUTED["function"]]}],
        },
        CALLING,
    ),
    "bedrock": (chat([{"text": "a"}], [{"text": "b"}]) | {"system": [{"text": "s"}]}, BRIEF),
    "bedrock tools": (
        chat(
            [{"text": "a"}],
            [
                {"reasoningContent": {"reasoningText": {"text": "hm"}}},
                {"toolUse": {"name": "weather", "input": OSLO}},
            ],
            [{"toolResult": {"content": [{"json": RAIN}]}}],
            [{"text": "b"}],
        )
        | {
            "toolConfig": {
                "tools": [
                    {
                        "toolSpec": WEATHER["function"]
                        | {"parameters": None, "inputSchema": {"json": PARAMETERS}}
                    }
                ]
            }
        },
        CALLING,
    ),
    "openai responses": (
        {
            "input": [turn("user", [{"type": "input_text", "text": "a"}])],
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
                {"type": "function_call", "name": "weather", "arguments": json.dumps(OSLO)},
                {"type": "function_call_output", "output": json.dumps(RAIN)},
                turn("assistant", [{"type": "output_text", "text": "b"}]),
            ],
            "tools": [WEATHER["function"]],
        },
        CALLING,
    ),
    "openai preferences": (
        {
            "input": {"messages": [turn("user", "a")]},
            "preferred_output": [turn("assistant", "b")],
            "non_preferred_output": [turn("assistant", "z")],
        },
        PAIR,
    ),
    "openai batch": ({"custom_id": "1", "body": BRIEF}, BRIEF),
    "anthropic": (chat("a", "b") | {"system": [{"type": "text", "text": "s"}]}, BRIEF),
    "cohere": (
        {"messages": [turn("System", "s"), turn("User", "a"), {"role": "Chatbot", "message": "b"}]},
        BRIEF,
    ),
    "typed values": (
        chat(
            [{"type": "text", "value": "a"}],
            [
                {"type": "reasoning", "value": "hm"},
                {"type": "tool_call", "value": json.dumps({"name": "weather", "arguments": OSLO})},
            ],
            [{"type": "tool_result", "content": RAIN}],
            [{"type": "text", "content": "b"}],
        )
        | {"tools": json.dumps([WEATHER])},
        CALLING,
    ),
    "xtuner": ({"conversation": [{"system": "s", "input": "a", "output": "b"}]}, BRIEF),
    "prompt in turns": (
        {"prompt": chat(*"axc")["messages"], "completion": [turn("assistant", "b")]},
        CORRECTED,
    ),
    "train": (corrected(train=False), CORRECTED),
    "training": (corrected(training="false"), CORRECTED),
    "masked": (corrected(masked=True), CORRECTED),
    "loss": (corrected(loss=False), CORRECTED),
    "loss weight": (corrected(loss_weight=0.0), CORRECTED),
    "pair": ({"prompt": "a", "chosen": "b", "rejected": "z"}, PAIR),
    "pair in sharegpt": (
        {
            "conversations": [{"from": "human", "value": "a"}],
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "z"},
        },
        PAIR,
    ),
    "pair that repeats its prompt": (
        {"prompt": "a", "chosen": chat(*"ab")["messages"], "rejected": chat(*"az")["messages"]},
        PAIR,
    ),
    "pair without a prompt": (
        {"chosen": chat(*"axcb")["messages"], "rejected": chat(*"axcz")["messages"]},
        CORRECTED | {"rejected": PAIR["rejected"]},
    ),
    "pair of transcripts": (
        {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "\n\nHuman: a\n\nAssistant: z"},
        PAIR,
    ),
    "instances": (
        {"name": "task", "instruction": "a", "instances": [{"input": "x", "output": "b"}]},
        chat("a\n\nx", "b"),
    ),
    "squad": (
        {"context": "x", "question": "a", "answers": {"text": ["b", "c"], "answer_start": [0, 1]}},
        chat("a\n\nx", "b"),
    ),
    "entities": ({"prompt": "a", "output": [{"type": "PER"}]}, chat("a", '[{"type": "PER"}]')),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_the_record_that_it_means(name, save):
    row, record = SPELLINGS[name]
    assert read(save("a.jsonl", [row, row])) == [record, record]


def test_each_question_inside_an_article_is_a_row_with_its_context(save):
    asked = [{"question": q, "answers": [{"text": q * 2, "answer_start": 0}]} for q in "ab"]
    whole = {"data": [{"title": "t", "paragraphs": [{"context": "x", "qas": asked}]}]}
    assert read(save("a.json", json.dumps(whole))) == [chat(f"{q}\n\nx", q * 2) for q in "ab"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("a", [{"type": "citation", "url": "x"}]), "no known kind of part"),
        (chat("a", {"answer": 4}), "no known kind of part"),
        (chat([{"inlineData": {}}], "b"), "only text trains"),
        (corrected(train_only_tail=True), '"train_only_tail" may say what is not to be trained'),
        (corrected(weight=-1), "neither to train nor not to"),
        (chat("a", "b") | {"label": 0}, "+data.columns.keep=label"),
        ({"text": {"a": 1}}, "not text"),
    ],
)
def test_what_is_not_understood_stops_the_run(row, cause, save):
    message = refusal(save("a.jsonl", [row]))
    assert cause in message
    assert "skip_bad_rows" not in message  # no row would be left


@pytest.mark.parametrize("flag", [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"skip": 1}])
def test_a_row_that_is_not_to_be_trained_is_left_out_and_counted(
    flag, save, tokenizer, store, capsys
):
    path = save("a.jsonl", [chat("a", "wrong") | flag, chat("a", "b")])
    data = prepare(DataConfig(path=path, eval_fraction=0), tokenizer, store)
    assert trained_texts(tokenizer, data.train.examples) == ["b<|im_end|>"]
    assert "1 row left out as marked not to be trained" in capsys.readouterr().err
    assert len(read(path, columns={"keep": ""})) == 2


@pytest.mark.parametrize(
    "answer",
    [
        turn(
            "assistant", [{"type": "text", "text": t, "train": t == " 4."} for t in ("5?", " 4.")]
        ),
        turn("assistant", "5? 4.", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": 0}]),
    ],
)
def test_a_flagged_part_is_shown_but_not_trained(answer, save, tokenizer, store):
    path = save("a.jsonl", [{"messages": [turn("user", "a"), answer]}])
    (example,) = prepare(DataConfig(path=path, eval_fraction=0), tokenizer, store).train.examples
    assert tokenizer.decode(example.ids).endswith("5? 4.<|im_end|>")
    assert trained_texts(tokenizer, [example]) == [" 4.<|im_end|>"]


@pytest.mark.parametrize(
    "row",
    [
        {"name": "task", "instruction": "a", "things": [[1]]},
        {"title": "t", "id": "q1", "notes": {"x": 1}},
        {"question": "a", "one": "b", "two": "c"},
    ],
)
def test_no_column_is_advised_that_the_rows_do_not_show_to_be_sound(row, save):
    assert set(re.findall(r"columns\.\w+=(\w+)", refusal(save("a.jsonl", [row])))) == {"COLUMN"}


@pytest.mark.parametrize(
    "header", ["text,category", "text,label", "Review,Stimmung", "sentence,y", "text,target"]
)
@pytest.mark.parametrize("labels", [("good", "bad"), ("0", "1")])
def test_texts_and_labels_need_no_mapping_even_when_sorted(header, labels, save):
    rows = [(f"Remark number {n} here", labels[n // 150]) for n in range(300)]
    path = save(
        "a.csv", f"id,{header}\n" + "".join(f"{n},{t},{x}\n" for n, (t, x) in enumerate(rows))
    )
    assert read(path) == [chat(*row) for row in rows]
    assert read(path, columns={"text": header.split(",")[0]})[0] == {"text": rows[0][0]}


@pytest.mark.parametrize("remark", [lambda n: "checked", lambda n: f"Ask about {n}" * (n % 7 == 0)])
@pytest.mark.parametrize("header", ["text,intent", "Review,y"])
def test_a_column_of_remarks_changes_nothing_in_texts_and_labels(header, remark, save):
    rows = [(f"Question {n}", "ab"[n % 2] * 3) for n in range(30)]
    lines = "".join(f"{text},{label},{remark(n)}\n" for n, (text, label) in enumerate(rows))
    assert read(save("a.csv", f"{header},Remarks\n{lines}")) == [chat(*row) for row in rows]


def test_a_small_held_out_file_is_read_as_its_training_file_was(save, tokenizer, store, capsys):
    train = save("a.csv", "text,y\n" + "".join(f"Remark {n},{n % 2}\n" for n in range(20)))
    data = prepare(DataConfig(train, save("b.csv", "text,y\nOther,1\n")), tokenizer, store)
    assert list(data.eval.records) == [chat("Other", "1")]
    assert "+data.columns.text=text" in capsys.readouterr().err


def test_texts_with_bookkeeping_stay_plain_text_and_a_missing_header_is_named(save):
    rows = [{"text": f"Page {n}", "url": f"u{n % 2}", "lang": "en", "n": n} for n in range(30)]
    assert read(save("a.jsonl", rows))[1] == {"text": "Page 1"}
    lines = "".join(f"Remark number {n},{'ab'[n % 2]}x\n" for n in range(30))
    assert "has no header" in refusal(save("a.csv", lines))


def test_stray_quotes_never_join_two_rows_in_silence(save):
    text = 'question\tanswer\nWho?\t"Hamlet\nSize?\t5"\n'
    assert read(save("a.tsv", text)) == [chat("Who?", '"Hamlet'), chat("Size?", '5"')]
    assert "row 2: a quote is out of place" in refusal(save("a.csv", text.replace("\t", ",")))
    code = 'question\tanswer\nCode?\t"if x:\n\treturn"\n'
    assert read(save("b.tsv", code)) == [chat("Code?", "if x:\n\treturn")]


def test_a_text_with_its_own_markers_does_not_get_them_twice(save, store):
    tokenizer = family_tokenizer("llama3")
    texts = [f"<|begin_of_text|>{word}<|eot_id|>" for word in ("One", "Two")]
    path = save("a.jsonl", [{"text": text} for text in texts])
    (example,) = prepare(DataConfig(path=path, eval_fraction=0), tokenizer, store).train.examples
    assert tokenizer.decode(example.ids) == "".join(texts)


def test_call_ids_are_adapted_to_a_template_that_insists_on_nine_characters(save, tokenizer, store):
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
        "{{ c.function | tojson }}{{ c.id }}{% endfor %}{{ m.content + eos_token }}{% endfor %}"
    )
    calling = turn("assistant", "", tool_calls=[call() | {"id": "call_8Fq2LmZ0aa"}])
    path = save("a.jsonl", [{"messages": [turn("user", "a"), calling], "tools": [WEATHER]}])
    data = prepare(DataConfig(path=path, eval_fraction=0), tokenizer, store)
    assert trained_texts(tokenizer, data.train.examples)[0].endswith("}}Fq2LmZ0aa<|im_end|>")


@pytest.mark.parametrize("family", ["smollm2", "gemma", "llama3"])
def test_one_system_prompt_is_trained_and_kept_in_the_template(family, save, store):
    tokenizer, system = family_tokenizer(family), 'Say "yes", {{ or }} \\n\nno.'
    cfg = DataConfig(save("a.jsonl", [chat("a", "b"), BRIEF]), eval_fraction=0, system=system)
    data = prepare(cfg, tokenizer, store)
    plain, own = (tokenizer.decode(x.ids) for x in data.train.examples)
    served = data.tokenizer.apply_chat_template(
        [turn("user", "a")], tokenize=False, add_generation_prompt=True
    )
    assert plain.count(system) == 1
    assert plain.startswith(served)
    assert system not in own


def test_advice_on_length_holds_at_once_and_respects_the_model(save, tokenizer, store, capsys):
    path = save("a.jsonl", [chat(*["word " * 40] * 30)])
    prepare(DataConfig(path, eval_fraction=0, max_length=512), tokenizer, store)
    advised = int(re.search(r"Pass data.max_length=(\d+)", capsys.readouterr().err)[1])
    prepare(DataConfig(path, eval_fraction=0, max_length=advised), tokenizer, store)
    assert "truncated," not in capsys.readouterr().err
    for length in (64, 22016):
        with pytest.raises(DataError, match=r"takes at most 128\. Shorten") as caught:
            prepare(DataConfig(path, eval_fraction=0, max_length=length), tokenizer, store, 128)
        assert "max_length" not in str(caught.value)


def test_a_folder_of_data_is_read_without_the_runs_inside_it(save, tmp_path):
    save("data/a.jsonl", [chat("a", "b")])
    save("data/outputs/day/run/.hydra/config.yaml", "")
    for name in ("day/run/metrics.jsonl", f"store/train/{'a' * 20}/metrics.jsonl"):
        save(f"data/outputs/{name}", [{"step": 1}])
    assert read(tmp_path / "data") == read(tmp_path / "data/**/*.jsonl") == [chat("a", "b")]


def test_many_columns_of_one_name_stay_apart_and_short(save):
    from cogexp.data.read.tables import _unique

    names = _unique(["x"] * 50_000)
    assert len(set(names)) == 50_000
    assert max(map(len, names)) < 20
