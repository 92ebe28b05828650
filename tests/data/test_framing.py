import json

import pytest

from cogexp.data.framing import UNIT, Frame, NoFrame
from tests.making.task_model.tasks import ORDERS, calling, chat

NAMES = "Ann Lee", "Bo", "Cy O'Neil", "Dé", "Eve", 'Flo "F" Gray', "Gus", "Hal", "Ida", "Jo"
TICKETS = [
    chat(
        f"{name} cannot {('pay', 'log in')[at % 2]}" + f", order {at}70" * (at % 3 > 0),
        {
            "queue": ("billing", "access")[at % 2],
            "who": {"name": name, "known": at < 5},
            "order": int(f"{at}70") if at % 3 else None,
        },
    )
    for at, name in enumerate(NAMES, 1)
]
TASKS = {
    "a label": [chat(f"row {at}", ("yes", "not at all")[at % 2]) for at in range(8)],
    "labels": [chat(f"row {at}", [["a"], ["a", "c"], [], ["b", "c"]][at % 4]) for at in range(16)],
    "a bare copy": [chat(f"I am {name}.", name) for name in NAMES],
    "nested JSON": TICKETS,
    "tight JSON": [chat(f"{at} of {at}.50", f'{{"n":{at},"at":{at}.50}}') for at in range(9)],
    "a list of copies": [chat(f"{at} and 1{at}", {"ids": [at, 10 + at]}) for at in range(9)],
    "a list of objects": [
        chat(f"{a} met {b}", [{"name": a, "role": "host"}, {"name": b, "role": "guest"}])
        for a, b in zip(NAMES, reversed(NAMES), strict=True)
    ],
}


@pytest.mark.parametrize("task", TASKS)
def test_an_answer_is_written_as_it_was_read_and_of_known_pieces(task):
    frame = Frame(TASKS[task])
    for record in TASKS[task]:
        request, answer = (turn["content"] for turn in record["messages"])
        row = frame.read(record)
        assert (row.request, row.texts) == (request, ())
        assert frame.write(row) == answer.replace("\\u00e9", "é")
        pieces = {x for x in frame.pieces(row.filled, row.chosen) if isinstance(x, str)}
        assert pieces <= set(frame.fixed_texts())


def test_fixed_text_and_its_choice_are_one_piece_and_a_copy_follows_the_request():
    frame = Frame(TICKETS)
    row = frame.read(TICKETS[0])
    assert row.parts == ("", "Ann Lee", " cannot log in, order ", "170", "")
    assert frame.pieces(row.filled, row.chosen) == (
        *('{"queue": "access"', ', "who": {"name": "', 0, '"', ', "known": true'),
        *('}, "order": ', 1, "}"),
    )
    changed = row._replace(parts=("", "a\\b", " cannot log in, order ", "5", ""))
    assert json.loads(frame.write(changed)) == {
        "queue": "access",
        "who": {"name": "a\\b", "known": True},
        "order": 5,
    }
    assert str(frame) == (
        "queue is one of 2 choices; who.known is one of 2 choices; "
        "copied from the request: who.name, order"
    )


def test_calls_are_written_between_their_tags():
    both = calling("start the fan, dim to 3", ("fan", {"on": True}), ("dim", {"level": 3}))
    others = [
        calling(f"stop it, dim to {x}", ("fan", {"on": False}), ("dim", {"level": x}))
        for x in (4, 5)
    ]
    frame = Frame([*ORDERS, both, *others])
    assert frame.write(frame.read(both)) == (
        '<tool_call>\n{"name": "fan", "arguments": {"on": true}}\n</tool_call>\n'
        '<tool_call>\n{"name": "dim", "arguments": {"level": 3}}\n</tool_call>'
    )


def test_keys_come_in_the_requests_order_where_the_answers_have_them_so():
    rows = [chat(f"from a{at} to b{at}", {"from": f"a{at}", "to": f"b{at}"}) for at in range(5)]
    back = [chat(f"to b{at} from a{at}", {"to": f"b{at}", "from": f"a{at}"}) for at in range(4)]
    frame = Frame(rows + back)
    assert frame.write(frame.read(back[0])) == '{"to": "b0", "from": "a0"}'


def test_a_value_that_the_request_has_twice_is_found_by_the_words_beside_it():
    rows = [chat(f"unit {at} to x {at + 20}", {"unit": at, "x": at + 20}) for at in range(6)]
    twice = chat("to x 7 send unit 7", {"unit": 7, "x": 7})
    frame = Frame([*rows, twice])
    assert [frame.fields[tag].name for tag in frame.read(twice).tags] == ["x", "unit"]


def test_few_values_are_copies_unless_the_instructions_list_them():
    rows = [chat(f"fly to {x} at {at}", {"city": x}) for x in ("Rome", "Oslo") for at in range(5)]
    assert str(Frame(rows)) == "copied from the request: city"
    told = {"role": "system", "content": "We serve Rome, Oslo and Bern."}
    assert (
        str(Frame({"messages": [told, *x["messages"]]} for x in rows)) == "city is one of 2 choices"
    )


def test_a_value_that_is_neither_is_learnt_as_text():
    rows = [chat(f"{at} plus 100", {"sum": at + 100}) for at in range(1, 20)]
    frame = Frame(rows)
    assert (str(frame), frame.write(frame.read(rows[2]))) == ("learnt as text: sum", '{"sum": 103}')


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        (
            [chat(f"Why {at}?", f"Because of {at + 1}.") for at in range(9)],
            "the answer is free text",
        ),
        ([chat(f"{at}", {"why": f"reason {at} " * 9}) for at in range(9)], "why is free text"),
        ([{"text": "Once upon a time."}], "one request and one answer"),
        ([{"messages": 2 * x["messages"]} for x in TICKETS], "one request and one answer"),
        ([*ORDERS, ORDERS[0] | {"tools": []}], "their system prompts or their tools"),
        ([chat(f"{at}", ["NOUN", "VERB", "NOUN"]) for at in range(9)], "lists repeat choices"),
    ],
)
def test_what_has_no_frame_says_why(records, reason):
    with pytest.raises(NoFrame, match=reason):
        Frame(records)


def test_a_word_with_vowel_signs_is_whole():
    assert UNIT.findall("मुझे कल दिल्ली") == ["मुझे", "कल", "दिल्ली"]
    records = [chat(f"दिल्ली में दिल {at}", {"what": "दिल", "n": at}) for at in range(20)]
    records += [chat(f"कल {'क' * at} 1", {"what": "क" * at, "n": 1}) for at in range(2, 22)]
    assert Frame(records).read(records[3]).parts[:2] == ("दिल्ली में ", "दिल")
