"""A teacher by URL, against a stand-in whose quality is known."""

import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.config.training import ObjectiveConfig
from cogexp.core.errors import CogexpError
from cogexp.core.store import Store
from cogexp.data.framing import Frame, request_of
from cogexp.data.records.reading import read_path
from cogexp.making.remote_teacher.fitting import Fitter, answer_of
from cogexp.making.remote_teacher.prompts import Examples, requests_written
from cogexp.making.remote_teacher.teacher import KEY_VARIABLE, RemoteTeacher, frame_of, taught_rows
from tests.making.stand_in import standing_in


def chat(request, answer=None, system=None):
    turns = {"system": system, "user": request, "assistant": answer}
    return {"messages": [{"role": role, "content": x} for role, x in turns.items() if x]}


SIZES = {"billing": 15, "shipping": 12, "Card_Lost": 3}
OWN = [chat(f"about {label} {n}", label) for label, size in SIZES.items() for n in range(size)]
NEW = [chat(f"new {label} {n}") for label in SIZES for n in range(2)]


def knowing(request):
    """Right about each request. Asked to write, it begins with two that exist and a repeat."""
    if not (found := re.search(r"the answer is (\w+).*This is set (\d+)", request, re.DOTALL)):
        return request.split()[1].rstrip("?")
    label, number = found.groups()
    fresh = [f"written {label} {number}-{n}" for n in range(8)]
    return json.dumps([f"About {label} 0", f"TEST  {label}?", fresh[0], *fresh])


@pytest.fixture
def server():
    with standing_in(knowing) as server:
        yield server


@pytest.fixture
def warnings():
    with console.keeping_warnings(kept := []):
        yield kept


@pytest.fixture
def teach(server, tmp_path):
    def run(own=OWN, new=NEW, scored=(), bar=None, url=None, **keys):
        cfg = ObjectiveConfig(teacher=url or server.url, **keys)
        teacher = RemoteTeacher(cfg, Store(tmp_path / "store"), own, frame_of(own, False), bar)
        return taught_rows(teacher, new, scored, tmp_path)

    return run


def test_rows_are_answered_announced_and_saved_as_data(
    server, teach, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, "made-up-key")
    scored = [chat("test shipping", "shipping")]
    rows = teach(new=[*NEW, NEW[0], chat("About billing 1"), chat("Test shipping")], scored=scored)
    assert rows == [chat(text := request_of(x), text.split()[1]) for x in NEW]
    said = capsys.readouterr().err
    assert re.findall(r"is sent (\d+) requests", said) == ["10", "6"] and len(server.bodies) == 16
    assert "test shipping" not in json.dumps(server.bodies).lower()
    assert server.keys == {"Bearer made-up-key"}
    path = tmp_path / "teacher_rows.jsonl"
    assert list(read_path(DataConfig(path=str(path)))) == rows
    assert {json.loads(x)["labelled_by"] for x in path.read_text().splitlines()} == {"sage"}


def test_a_request_has_its_nearest_rows_last_and_the_choices_that_nothing_lists(server, teach):
    teach(new=[chat("new shipping 11")])
    system, *turns = (turn["content"] for turn in server.bodies[-1]["messages"])
    assert system.endswith("Card_Lost; billing; shipping")
    assert len(turns) == 33 and turns[-3:] == ["about shipping 11", "shipping", "new shipping 11"]
    told = "Say billing, shipping or Card_Lost."
    teach([chat(request_of(x), answer_of(x), told) for x in OWN], [chat("a billing", None, told)])
    system = server.bodies[-1]["messages"][0]["content"]
    assert system.startswith(told) and system.count("shipping") == 1


def test_nearest_rows_are_found_without_spaces_and_under_the_same_system_prompt():
    rows = [
        chat("明天天气怎么样", "a"),
        chat("播放一首歌曲", "b"),
        chat("请播放歌曲", "c", "other"),
    ]
    (nearest,) = Examples(rows).nearest([chat("请播放歌曲")])
    assert list(map(answer_of, nearest)) == ["b", "a"]


@pytest.mark.parametrize(("encoder_misses", "is_learnt"), [(2, False), (3, True)])
def test_a_teacher_below_the_encoder_is_paid_no_further(
    server, teach, warnings, tmp_path, encoder_misses, is_learnt
):
    replies = iter(["I cannot say."] * 3)
    server.reply = lambda request: next(replies, None) or knowing(request)

    def bar(learnt, asked):
        assert sorted(map(request_of, asked)) == sorted(server.asked)
        assert set(map(answer_of, learnt)) == set(SIZES) and len(learnt) + len(asked) == len(OWN)
        shown = {turn["content"] for body in server.bodies for turn in body["messages"][1:-1:2]}
        assert shown <= set(map(request_of, learnt)) and shown.isdisjoint(server.asked)
        return [""] * encoder_misses + list(map(answer_of, asked[encoder_misses:]))

    rows = teach(bar=bar, write_rows=2)
    assert len(rows) == 8 * is_learnt and (tmp_path / "teacher_rows.jsonl").exists() == is_learnt
    if not is_learnt:
        assert len(server.bodies) == 10
        assert "70.0% of 10 of your own rows right, and the encoder 80.0%" in warnings[0]


def test_without_an_encoder_the_bar_is_the_nearest_row(server, teach, warnings):
    server.reply = lambda _: "billing"
    assert teach() == [] and "copying the nearest row's answer 100.0%" in warnings[0]


def test_answers_that_do_not_fit_are_counted(server, teach, warnings):
    odd = {
        "a": "refunds",
        "b": "",
        "c": 400,
        "d": {"content": "billing", "finish_reason": "length"},
    }
    server.reply = lambda request: odd[request] if request in odd else knowing(request)
    assert len(teach(new=[*NEW, *map(chat, odd)])) == 6
    assert warnings == [
        "4 of the teacher's answers to 10 rows left out: 1 not in the frame of your answers, "
        "1 empty, 1 refused by the server, 1 cut off by the server."
    ]


def test_rows_are_written_for_the_rare_choices_and_none_asks_what_another_does(server, teach):
    scored = [chat(f"test {label}", label) for label in SIZES]
    server.reply = lambda x: "lost" if x == "written Card_Lost 1-3" else knowing(x)
    rows = teach(new=[], scored=scored, write_rows=13)
    # 3 and 12 rows become 14 each, and one answer does not fit.
    assert Counter(map(answer_of, rows)) == {"Card_Lost": 10, "shipping": 2}
    requests = list(map(request_of, rows))
    assert len(set(requests)) == 12 and all(x.startswith("written") for x in requests)
    assert "test " not in json.dumps(server.bodies).lower()
    assert Counter(body["temperature"] for body in server.bodies) == {0: 10 + 13, 1: 3}


@pytest.mark.parametrize(
    "reply", ['<think>[1]</think>```json\n["a b", "c"]\n```', 'Here:\n1. "a b"\n2) c\nEnjoy!']
)
def test_written_requests_are_read_as_models_list_them(reply):
    assert requests_written(reply) == ["a b", "c"]


def test_nothing_is_paid_for_twice(server, teach):
    down = request_of(NEW[-1])
    server.reply = lambda request: 503 if request == down else knowing(request)
    with pytest.raises(CogexpError, match=r"HTTP 503.*so far are kept"):
        teach()
    server.reply = knowing

    def asked(**keys):
        server.bodies.clear()
        teach(**keys)
        return sorted(server.asked)

    assert asked() == [down]
    assert asked(new=[chat("one billing more"), *NEW]) == ["one billing more"]
    assert not any("new" in x for x in asked(own=[*OWN, chat("new billing 0 too", "billing")]))
    assert len(asked(write_rows=3)) == 1 + 3
    assert asked(write_rows=4) == ["written Card_Lost 1-2"]
    # A corrected example must not live on in the answers that it was shown for.
    assert "new billing 0" in asked(own=[chat("about billing 0", "shipping"), *OWN[1:]])


def test_requests_go_side_by_side_and_two_jobs_pay_once(server, teach):
    pair = threading.Barrier(2, timeout=60)
    server.reply = lambda request: str(pair.wait()) and knowing(request)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: teach(new=NEW[:4], own=[]), range(2))
    assert first == second and len(server.bodies) == 4


@pytest.mark.parametrize("status", [404, 400, 200])
def test_no_message_has_the_password_or_the_query(server, teach, capsys, status):
    server.reply = lambda _: status
    url = server.url.replace("//", "//me:hunter2@") + "?key=open%2Bsesame"
    if status == 200:  # as with a slash in a password, where the login would be taken for the host
        url = server.url.replace("/v1", "/hunter2@x/v1")
    with pytest.raises(CogexpError, match=r"Cannot POST|%2F") as caught:
        teach(url=url)
    assert not re.search("hunter2|sesame", str(caught.value) + capsys.readouterr().err)
    assert bool(server.bodies) == (status != 200)


TICKETS = [
    chat(
        f"order A{n}x, {n}.50 paid",
        f'{{"queue": "{"Billing" if n % 2 else "tech_support"}", '
        f'"urgent": {json.dumps(n % 3 == 0)}, "order": "A{n}x", "sum": {n}.50}}',
    )
    for n in range(10, 40)
]
TICKET = '{"queue": "tech_support", "urgent": true, "order": "B7y", "sum": 3.10}'
TAGS = [chat(f"n {n}", json.dumps(["red", "Big", "old"][n % 3 : n % 3 + 2])) for n in range(30)]


@pytest.mark.parametrize(
    ("own", "reply", "learnt"),
    [
        *((OWN, x, "Card_Lost") for x in ("card lost", '"Card_Lost".', "**card-lost**")),
        (OWN, "<think>billing?</think>\n```\nCard_Lost\n```", "Card_Lost"),
        *((OWN, x, None) for x in ("lost", "billing or shipping", '["billing"]', "{}")),
        (TICKETS, f"Here:\n```json\n{TICKET}\n```", TICKET),
        (TICKETS, '{"sum":"3.10","order":"b7y","Urgent":"True","queue":"Tech Support"}', TICKET),
        *((TICKETS, TICKET.replace(x, "sales"), None) for x in ("tech_support", "B7y", "urgent")),
        (TICKETS, TICKET.replace('"urgent": true, ', ""), None),
        (TICKETS, TICKET[:-1], None),
        (TAGS, '["big", "RED"]', '["red", "Big"]'),
        (TAGS, '["red", "blue"]', None),
    ],
)
def test_an_answer_is_put_as_the_users_are_or_left_out(own, reply, learnt):
    fitted = Fitter(Frame(own), own).fitted(chat("order B7y, 3.10 paid"), reply)
    assert (fitted and answer_of(fitted)) == learnt


def test_two_fields_may_copy_the_same_words():
    own = [chat(f"d{n} at t{n}", json.dumps({"day": f"d{n}", "time": f"t{n}"})) for n in range(9)]
    both = '{"day": "now", "time": "now"}'
    assert answer_of(Fitter(Frame(own), own).fitted(chat("come now"), both)) == both


def test_a_choice_that_only_a_held_out_row_has_is_neither_told_nor_learnt():
    fitter = Fitter(Frame([*OWN, chat("held out", "secret")], labelled=True), OWN)
    assert fitter.fitted(NEW[0], "secret") is None and set(fitter.open_choices()[()]) == set(SIZES)


def call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": function}],
    }


@pytest.mark.parametrize("has_frame", [True, False])
def test_calls_that_the_server_parsed_are_learnt(server, teach, has_frame):
    tools = [{"type": "function", "function": {"name": name}} for name in ("go", "stay")]

    def answer(request):
        name, place = request.split()
        return call(name, "{" if place == "broken" else json.dumps({"to": place}))

    def row(request, *turn):
        return {"messages": [*chat(request)["messages"], *turn], "tools": tools}

    server.reply = answer
    own = [row(x := f"{name} town{n}", answer(x)) for name in ("go", "stay") for n in range(9)]
    rows = teach(own * has_frame, list(map(row, ("go Köln", "fly Rome", "go broken"))))
    assert rows == [row("go Köln", call("go", '{"to": "Köln"}'))]
    body = server.bodies[-1]
    # OpenAI refuses an earlier call that has no result.
    assert body["tools"] == tools and "assistant" not in [x["role"] for x in body["messages"]]
    assert ('{"to": "town' in body["messages"][0]["content"]) == has_frame


def test_a_teacher_with_nothing_to_do_is_not_asked(server, teach, warnings):
    assert teach(new=[]) == server.bodies == [] and "data.unlabelled" in warnings[0]
