"""Unlabelled rows, calibration, the fallback's rate, and other scripts."""

from random import Random

import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

from cogexp.data.framing import Frame
from cogexp.making.task_model.calibration import Reply, scale_for, temperature_for
from cogexp.making.task_model.encoder import DEFAULT, MULTILINGUAL, Encoder, name_for
from cogexp.making.task_model.probe import Choices
from cogexp.making.task_model.variation import Varier
from tests.making.task_model.tasks import chat

RANDOM = torch.Generator()


def choices_for(answers):
    records = [chat(f"row {at}", answer) for at, answer in enumerate(answers)]
    frame = Frame(records)
    return Choices(frame), list(map(frame.read, records))


def test_the_head_is_scikit_learns_logistic_regression():
    labels = np.arange(90) % 3
    meanings = normalize(torch.randn(90, 8, generator=RANDOM.manual_seed(0)) + torch.eye(8)[labels])
    choices, rows = choices_for(np.array(["one", "three", "two"])[labels].tolist())
    ours = choices.chances(choices.fitted(meanings, choices.wanted(rows)), meanings)
    theirs = LogisticRegression(C=30, tol=1e-8).fit(meanings, labels).predict_proba(meanings)
    assert ours.numpy() == pytest.approx(theirs, abs=0.01)


def test_a_topic_spreads_to_neighbours_and_what_they_do_not_share_stays():
    places, topics = make_moons(400, noise=0.05, random_state=0)
    meanings = normalize(torch.tensor(np.c_[places, np.full(400, 3.0)]).float())
    urgent = np.random.RandomState(0).rand(400) < 0.4
    choices, rows = choices_for(
        {"queue": "ab"[topic], "urgent": bool(x)} for topic, x in zip(topics, urgent, strict=True)
    )
    wanted, is_wrong = choices.wanted(rows), torch.arange(400) % 6 == 0
    queue, flag = ([x == name for x in choices.fields.tolist()] for name in (0, 1))
    tuned = 0.01 + 0.98 * wanted
    tuned = torch.where(is_wrong[:, None] & torch.tensor(queue), 1 - tuned, tuned)
    chances = choices.spread(meanings, wanted[:40], tuned[40:])

    def right(chances, field):
        return (chances[:, field].argmax(1) == wanted[40:, field].argmax(1)).float().mean()

    assert right(tuned[40:], queue) < 0.85 and right(chances, queue) > 0.97
    assert right(chances, flag) > 0.97


def reply(logits, fallback):
    return Reply("", torch.tensor(logits), torch.tensor(fallback))


def test_the_temperature_is_the_one_that_made_the_answers():
    logits = 8 * torch.rand(4000, generator=RANDOM.manual_seed(0))
    rights = torch.rand(4000, generator=RANDOM) < (logits / 2).sigmoid()
    replies = [reply([[x, 0.0]], [-1e4]) for x in logits.tolist()]
    assert temperature_for(replies, rights.tolist(), 1.0) == pytest.approx(2, rel=0.1)
    assert temperature_for(replies[:3], [True] * 3, 1.0) == pytest.approx(1, abs=0.1)


def test_the_fallback_wins_at_its_rate_and_never_within_an_answer():
    replies = [reply([[10 + at / 10], [9.0]], [10.0, 1.0]) for at in range(1, 100)]
    assert scale_for(replies, 0.2) == pytest.approx(1.2)  # the 20th of 99
    replies[-1] = reply([[20.0], [13.0]], [10.0, 10.0])
    assert scale_for(replies, 0.2) == pytest.approx(1.1)


@pytest.fixture(scope="module")
def english(hub_model):
    return Encoder(str(hub_model(DEFAULT)))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Why was my card declined? I topped up yesterday, plz help asap", DEFAULT),
        ("send 3 archers to the north gate", DEFAULT),
        ("Wird es am Montag in Berlin regnen? Stell den Wecker auf sieben", MULTILINGUAL),
        ("Je voudrais annuler ma commande, le colis est en retard", MULTILINGUAL),
        ("¿Dónde está mi pedido? Quiero cambiar la dirección", MULTILINGUAL),
        ("今天会下雨吗？", MULTILINGUAL),
    ],
)
def test_auto_takes_the_encoder_that_knows_the_language(english, text, name):
    assert name_for([text], english) == name


def test_a_script_without_spaces_is_varied_too(english):
    records = [
        chat(text, label) for text, label in {"明天的天气": "a", "我的花在山上": "b"}.items()
    ]
    frame, random = Frame(records * 20), Random(0)
    rows = list(map(frame.read, records))
    varier = Varier(frame, rows, english, english.vectors)
    varied = {varier.kept(rows[0], random).request for _ in range(100)}
    assert len(varied) > 20 and not any(" " in text for text in varied)
    assert len({varier.foreign(random) for _ in range(20)}) > 10
