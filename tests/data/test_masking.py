import json
from copy import copy
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from cogexp.data.tokens.masking import ChatMasker
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.renderer import encode
from tests.data.families import SPECIAL, family_tokenizer, sentencepiece_tokenizer
from tests.data.samples import WEATHER, call, chat, trained_texts, turn

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
AWKWARD = [
    "\n",
    "\n\n",
    " ",
    "  ",
    "The",
    "Yes",
    "assistant",
    "user\n",
    "é",
    "字",
    "🙂",
    "{{",
    "1.",
]
texts = (
    st.lists(st.sampled_from(AWKWARD) | st.text(max_size=8), min_size=1, max_size=6)
    .map("".join)
    .filter(str.strip)
)


@st.composite
def conversations(draw, with_tools=False):
    messages = [turn("system", draw(texts))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(turn("user", draw(texts)))
        if with_tools and draw(st.booleans()):
            arguments = json.dumps({"city": draw(texts)}, ensure_ascii=False)
            messages += [turn("assistant", "", tool_calls=[call(arguments)])]
            messages += [turn("tool", draw(texts))]
        messages.append(turn("assistant", draw(texts)))
    return {"messages": messages, "tools": [WEATHER]} if with_tools else {"messages": messages}


def expected_turn(family, message):
    """Written out from each family's published format."""
    text = message["content"]
    if "tool_calls" in message:
        arguments = message["tool_calls"][0]["function"]["arguments"]
        text = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
        if family == "llama3_2":
            text = f'{{"name": "weather", "parameters": {arguments}}}'
    if family == "qwen3":
        text = "<think>\n\n</think>\n\n" + text.lstrip("\n")
    elif family.startswith(("llama", "gemma")):
        text = text.strip()
    return text + SPECIAL[family][1]


@cache
def prepared(family):
    tokenizer = family_tokenizer(family)
    amend_template(tokenizer, {"system", "tools", "calls", "results", "training"})
    return tokenizer, ChatMasker(tokenizer, 10_000)


def check_conversation(family, tokenizer, masker, record):
    messages, rows = record["messages"], masker.mask(record).rows
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert trained_texts(tokenizer, rows) == [expected_turn(family, messages[i]) for i in places]

    contexts = [
        row.ids[:start]
        for row in rows
        for start in range(1, len(row.ids))
        if row.trained[start] and not row.trained[start - 1]
    ]
    for context, index in zip(contexts, places, strict=True):
        before = json.loads(json.dumps(messages[:index]))
        for made in (c["function"] for m in before for c in m.get("tool_calls", ())):
            made["arguments"] = json.loads(made["arguments"])
        assert context == tokenizer.apply_chat_template(
            before,
            tools=record.get("tools"),
            add_generation_prompt=True,
            date_string="26 Jul 2024",
            return_dict=False,
        )


@pytest.mark.parametrize("family", ["smollm2", "llama3", "llama3_2", "qwen3", "gemma", "gemma3"])
@SEEDED
@given(record=conversations() | conversations(with_tools=True))
def test_exactly_the_assistant_turns_are_trained_after_their_real_prompts(family, record):
    check_conversation(family, *prepared(family), record)


@pytest.fixture(scope="module")
def real_smollm2(hub_model):
    tokenizer = load_tokenizer(hub_model(weights=False))
    amend_template(tokenizer, {"system", "tools", "calls", "results", "training"})
    return tokenizer, ChatMasker(tokenizer, 10_000)


@SEEDED
@given(record=conversations() | conversations(with_tools=True))
def test_the_same_holds_with_the_real_smollm2_tokenizer(real_smollm2, record):
    tokenizer, _ = real_smollm2

    def known(text):  # its vocabulary lacks some bytes
        return "".join(x if tokenizer.decode(tokenizer.encode(x)) == x else "?" for x in text)

    for message in record["messages"]:
        message["content"] = known(message["content"])
        for called in message.get("tool_calls", ()):
            called["function"]["arguments"] = known(called["function"]["arguments"])
    check_conversation("smollm2", *real_smollm2, record)


def mask(tokenizer, record, max_length=1000, **template_kwargs):
    if template_kwargs:
        tokenizer = copy(tokenizer)
        amend_template(tokenizer, (), template_kwargs)
    return ChatMasker(tokenizer, max_length).mask(record)


def test_a_token_that_would_span_the_start_of_an_answer_is_split(tokenizer):
    prompt = "<|im_start|>assistant\n"
    assert tokenizer.encode(prompt + "Yes")[:2] != tokenizer.encode(prompt)
    (row,) = mask(tokenizer, chat("Well?", "Yes")).rows
    assert trained_texts(tokenizer, [row]) == ["Yes<|im_end|>"]


def test_no_space_is_put_before_an_answer_that_is_tokenized_alone():
    tokenizer = sentencepiece_tokenizer(
        "{% for m in messages %}{{ 'Q:' + m.content + '\nA:' if m.role == 'user' "
        "else m.content + eos_token }}{% endfor %}"
    )
    (row,) = mask(tokenizer, chat("Hm?", "Yes")).rows
    assert tokenizer.convert_ids_to_tokens(row.ids) == ["<s>", *"▁Q:Hm?\nA:Yes", "</s>"]
    assert row.trained == bytes(10) + b"\1" * 4


def test_turns_share_one_row_where_the_template_allows(tokenizer):
    assert len(mask(tokenizer, chat("a", "b", "c", "d")).rows) == 1


@pytest.mark.parametrize("family", ["llama3", "gemma3", "phi3"])
def test_bos_comes_once_whether_or_not_the_template_writes_it(family):
    tokenizer = family_tokenizer(family)
    (row,) = mask(tokenizer, chat("a", "b")).rows
    assert row.ids[0] == tokenizer.bos_token_id
    assert row.ids.count(tokenizer.bos_token_id) == 1
    assert trained_texts(tokenizer, [row]) == ["b" + SPECIAL[family][1]]
    assert encode(tokenizer, "a") == encode(tokenizer, tokenizer.bos_token + "a")


THOUGHTFUL = {
    "messages": [
        turn("user", "a"),
        turn("assistant", "<think>\nfirst\n</think>\n\nb"),
        turn("user", "c"),
        turn("assistant", "d", reasoning_content="second"),
    ]
}


def test_each_thinking_turn_is_trained_as_it_is_seen_at_inference():
    tokenizer = family_tokenizer("qwen3")
    rows = mask(tokenizer, THOUGHTFUL).rows
    assert trained_texts(tokenizer, rows) == [
        "<think>\nfirst\n</think>\n\nb<|im_end|>",
        "<think>\nsecond\n</think>\n\nd<|im_end|>",
    ]
    assert "first" not in tokenizer.decode(rows[1].ids)


@pytest.mark.parametrize("family", ["qwen3_thinking_2507", "deepseek_r1_distill"])
def test_a_prompt_that_opens_the_thinking_is_followed_by_the_thoughts(family):
    tokenizer, end = family_tokenizer(family), SPECIAL[family][1]
    assert trained_texts(tokenizer, mask(tokenizer, THOUGHTFUL).rows) == [
        f"first\n</think>\n\nb{end}",
        f"second\n</think>\n\nd{end}",
    ]


def test_template_kwargs_turn_thinking_off_and_the_loss_of_thoughts_is_noticed():
    tokenizer = family_tokenizer("qwen3")
    masked = mask(tokenizer, THOUGHTFUL, enable_thinking=False)
    assert trained_texts(tokenizer, masked.rows) == ["b<|im_end|>", "d<|im_end|>"]
    assert tokenizer.decode(masked.rows[0].ids).endswith("<think>\n\n</think>\n\nb<|im_end|>")
    assert not masked.complete
    assert mask(tokenizer, THOUGHTFUL).complete


def test_a_turn_of_weight_zero_is_context_only(tokenizer):
    record = chat("a", "wrong", "c", "d")
    record["messages"][1]["weight"] = 0
    rows = mask(tokenizer, record).rows
    assert trained_texts(tokenizer, rows) == ["d<|im_end|>"]
    assert "wrong" in tokenizer.decode(rows[0].ids)


def test_a_chat_may_open_with_the_assistant(tokenizer):
    record = {"messages": [turn("assistant", "Hi"), *chat("a", "b")["messages"]]}
    rows = mask(tokenizer, record).rows
    assert trained_texts(tokenizer, rows) == ["Hi<|im_end|>", "b<|im_end|>"]


def test_a_template_without_an_end_token_still_teaches_the_model_to_stop(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    rows = mask(tokenizer, chat("a", "b", "c", "d")).rows
    assert trained_texts(tokenizer, rows) == [" b<|im_end|>", " d<|im_end|>"]


def test_an_answer_that_lacks_room_for_its_end_says_what_length_is_needed(tokenizer):
    record = chat("a", "bcdef")
    (whole,) = mask(tokenizer, record).rows
    length = len(whole.ids)
    assert mask(tokenizer, record, length).rows == [whole]
    cut = mask(tokenizer, record, length - 1)
    assert (cut.rows, cut.needed_length) == ([], length)


def test_the_length_of_a_huge_answer_is_estimated(tokenizer):
    huge = mask(tokenizer, chat("a", "b c " * 1_000_000), 200)
    assert not huge.rows
    assert 4_000_000 < huge.needed_length < 4_500_000


def test_an_end_token_right_after_the_turns_closing_token_is_trained_too(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content + '<|endoftext|><|im_end|>\n' }}{% endfor %}"
    )
    rows = mask(tokenizer, chat("a", "b")).rows
    assert trained_texts(tokenizer, rows) == ["b<|endoftext|><|im_end|>"]


def test_an_end_token_that_swallows_spaces_gives_the_tokenizers_own_prompt(tokenizer):
    tokenizer.add_tokens([AddedToken("<|im_end|>", lstrip=True, normalized=False, special=True)])
    record = chat("a  ", "b")
    (row,) = mask(tokenizer, record).rows
    assert row.ids[: row.trained.index(1)] == tokenizer.apply_chat_template(
        record["messages"][:1], add_generation_prompt=True, return_dict=False
    )
    assert "a<|im_end|>" in tokenizer.decode(row.ids)
