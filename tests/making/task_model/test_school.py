import json
from random import Random

import gguf
import numpy as np
import pytest
import torch

from cogexp.core.store import Store
from cogexp.data.framing import Frame
from cogexp.making.prune.shapes import Cut, Shape
from cogexp.making.prune.strategy import Trial, Tried
from cogexp.making.task_model.baseline import least_alike, tf_idf_answers
from cogexp.making.task_model.encoder import Encoder
from cogexp.making.task_model.optimizer import on_q4_0
from cogexp.making.task_model.pool import RIVALS, Pool
from cogexp.making.task_model.stage import student_of
from cogexp.making.task_model.strategy import Growing, Size, sizes_for
from cogexp.making.task_model.student import Lessons
from cogexp.making.task_model.teaching import School
from cogexp.making.task_model.tokens import Speller, new_tokenizer
from cogexp.making.task_model.variation import Varier
from cogexp.models.compute.device import choose_hardware
from tests.data.test_framing import TASKS, TICKETS
from tests.making.task_model.tasks import ACTS, LABELLED, chat, save_tiny_encoder

RECORDS = [chat(row["text"], row["label"]) for row in LABELLED]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Encoder(str(save_tiny_encoder(tmp_path_factory.mktemp("encoder"))))


def parts_for(records, encoder):
    frame = Frame(records)
    rows = list(map(frame.read, records))
    tokenizer = new_tokenizer(frame, [row.request for row in rows] * 2, 400, encoder)
    return frame, rows, tokenizer, Speller(tokenizer, frame)


def test_weights_on_the_grid_come_through_ggml_unchanged():
    weight = on_q4_0(original := torch.randn(64, 128, generator=torch.manual_seed(0)))
    kind = gguf.GGMLQuantizationType.Q4_0
    stored = gguf.quants.quantize(weight.half().float().numpy(), kind)
    assert np.array_equal(gguf.quants.dequantize(stored, kind), weight.numpy())
    assert (weight - original).norm() < 0.1 * original.norm()


@pytest.mark.parametrize("records", [RECORDS, TICKETS])
def test_training_sees_the_tokens_that_the_template_gives(records, encoder):
    frame, rows, tokenizer, speller = parts_for(records, encoder)
    varier, random = Varier(frame, rows, encoder, encoder.vectors), Random(0)
    varied = [varier.kept(row, random) for row in rows * 3]
    for parts in [*(row.parts for row in varied), ("Two  SPACES,\n<|end|> naïve 你好 ",)]:
        turn = [{"role": "user", "content": "".join(parts)}]
        wanted = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        assert [
            speller.start,
            *(x for own in speller.parts(parts) for x in own),
            speller.reply,
        ] == wanted


def test_a_varied_row_has_new_values_which_its_answer_copies(encoder):
    frame, rows, *_ = parts_for(TICKETS, encoder)
    varier, random = Varier(frame, rows, encoder, encoder.vectors), Random(0)
    varied = [varier.kept(rows[0], random) for _ in range(200)]
    answers = [json.loads(frame.write(row)) for row in varied]
    for row, answer in zip(varied, answers, strict=True):
        assert answer["who"]["name"] in row.request and str(answer["order"]) in row.request
        assert answer["queue"] == "access"
    assert len({x["order"] for x in answers}) > 30 < len({x["who"]["name"] for x in answers})


def test_a_rare_label_is_varied_more_than_its_share(encoder):
    rows = [chat(f"alpha {at}", "common") for at in range(95)]
    frame, rows, *_ = parts_for(rows + [chat(f"omega {at}", "rare") for at in range(5)], encoder)
    varier, random = Varier(frame, rows, encoder, None), Random(0)
    texts = [varier.loose(random) for _ in range(1000)]
    rare, common = (sum(word in text for text in texts) for word in ("omega", "alpha"))
    assert 0.15 < rare / (rare + common) < 0.4  # its rows are 5%


def test_the_teachers_doubts_count_where_the_answers_part(encoder):
    frame, rows, tokenizer, speller = parts_for(TASKS["labels"], encoder)
    member = {frame.fields[at].member + text: x for x, (at, text) in enumerate(frame.options)}
    rivals, odds = np.zeros((1, RIVALS), np.int32), np.zeros((1, RIVALS), np.float32)
    rivals[0, :2], odds[0, :2] = (
        [member['"b""b"'], member['"a"']],
        [0.25, 1 / 3],
    )  # with b; without a
    pool = Pool([rows[1]], 1, np.zeros((1, 4), np.float16), rivals, odds, np.ones(1, np.float32))
    batch = Lessons(pool, Varier(frame, rows, encoder, encoder.vectors), speller, 0).step(0).batch
    taught = [
        {tokenizer.decode([x]): round(y, 3) for x, y in zip(*own, strict=True) if y}
        for own in zip(batch.targets[:4].tolist(), batch.weights[:4].tolist(), strict=True)
    ]
    assert taught == [
        {'["a"': 0.75, '["c"': 0.25},
        {', "c"': 0.8, ', "b"': 0.2},
        {"]": 1},
        {"<|end|>": 1},
    ]


def test_a_student_that_was_stopped_ends_with_the_same_weights(encoder, tmp_path, monkeypatch):
    frame, size = Frame(RECORDS), Size(Shape(1, 32, 32), 300)
    rows, hardware = list(map(frame.read, RECORDS)), choose_hardware("cpu", "fp32")
    monkeypatch.setattr("cogexp.making.task_model.steps._FEWEST_BETWEEN", 1)

    def student(store):
        school = School(frame, rows, encoder, hardware, Store(tmp_path / store), 0, 0.01)
        return student_of(school, size, True)

    whole, step, asked = student("whole"), Lessons.step, []

    def stopping(self, number):
        asked.append(number)
        if len(asked) == whole.result.steps:
            raise KeyboardInterrupt
        return step(self, number)

    monkeypatch.setattr(Lessons, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        student("stopped")
    resumed = student("stopped")
    assert whole.result.steps < len(asked) < 1.5 * whole.result.steps
    files = [(x.model.folder / "model.safetensors").read_bytes() for x in (whole, resumed)]
    assert files[0] == files[1]


def test_the_teacher_reads_a_long_request_to_its_end(encoder):
    (windows,) = encoder.windows(["please " * 200 + "refund"])
    assert len(windows) > 3 and windows[-1].tokens[-2] == "refund"


def test_the_baseline_and_the_rows_that_are_least_alike():
    frame, asked = (
        Frame(RECORDS),
        ["find my parcel", "zebra crossing refund", "just close my account"],
    )
    rows = list(map(frame.read, RECORDS))
    answers, margins = zip(*tf_idf_answers(frame, rows, asked), strict=True)
    assert list(answers) == list(ACTS) and min(margins) == margins[1]
    assert least_alike([row.request for row in rows], asked) == {1}


def test_few_rows_of_labels_get_one_size_and_copies_both(encoder):
    labels = parts_for([chat(f"alpha {at}", "ab"[at % 2]) for at in range(40)], encoder)[0]
    assert [len(sizes_for(labels, 50, is_little)) for is_little in (True, False)] == [1, 3]
    assert len(sizes_for(parts_for(TICKETS, encoder)[0], 50, True)) == 2


def test_sizes_are_tried_until_one_holds_or_growing_stops_helping():
    sizes = [Size(Shape(layers, 32, 32), 300) for layers in (1, 2, 3)]

    def after(*outcomes, minutes=None):
        history = [
            Tried(Trial(cuts=(Cut(size.shape, 1),)), gap, gap < 0.02, True, 2.0)
            for size, gap in zip(sizes, outcomes, strict=False)
        ]
        trial = Growing(sizes, "Q4_0", minutes).next(history)
        return trial and trial.shape

    assert [after(), after(0.05), after(0.05, 0.03)] == ["1x32x32", "2x32x32", "3x32x32"]
    assert (
        after(0.01)
        is after(0.05, 0.06)
        is after(0.05, 0.04, 0.03)
        is after(0.05, minutes=3)
        is None
    )


def test_a_run_of_letters_that_the_encoder_gives_up_on_is_no_token(encoder):
    tokenizer = new_tokenizer(Frame(RECORDS), ["box" * 200, "the box"] * 3, 400, encoder)
    assert max(len(token.encode()) for token in tokenizer.get_vocab()) <= 32
    assert tokenizer.unk_token not in tokenizer.tokenize("box" * 500)
