"""From a school's pool of rows to a student, and to its calibrated twin. Both are in the store."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from cogexp.core import console
from cogexp.core.config.training import OptimizerConfig
from cogexp.core.files import read_json, write_json, write_text
from cogexp.core.results import (
    METRICS_FILE,
    TrainResult,
    finite,
    from_json,
    json_line,
    read_metrics,
)
from cogexp.core.store import Entry, fingerprint
from cogexp.data.examples import Record, sample_indices
from cogexp.data.framing import request_of
from cogexp.making.task_model.calibration import (
    Calibration,
    replies_to,
    scale_for,
    temperature_for,
)
from cogexp.making.task_model.optimizer import StudentOptimizer
from cogexp.making.task_model.steps import fit
from cogexp.making.task_model.strategy import Size
from cogexp.making.task_model.student import Learning, Lessons, new_student, weight_of_meaning
from cogexp.making.task_model.teaching import WEIGHTS, School
from cogexp.making.task_model.tokens import Speller, new_tokenizer
from cogexp.models.compute.heap import release_memory
from cogexp.models.parts import Witness, count_parameters
from cogexp.models.save import save_model
from cogexp.models.tokenizer import load_tokenizer
from cogexp.training.job import WITNESS_FILE
from cogexp.training.setup import summarize
from cogexp.training.stage import SavedModel

VERSION = 3
_SUMMARY, _CALIBRATION = "train.json", "calibration.json"
_ROUNDED, _WHOLE_SOFTMAX = 0.25, 0.1  # the last shares of a student's steps
_STUDENT_AGAIN_RATE = 0.2  # at twice this, a short further training loses a point
_CONTEXT, _TOKENS_A_WORD, _TOKENS_A_RARE_WORD = 4096, 4, 10
ENOUGH_FOR_A_RATE, _MOST_ROWS = 200, 2000  # of those that calibrate


@dataclass(frozen=True)
class Student:
    model: SavedModel
    tokenizer: Any
    result: TrainResult
    folder: Path  # with its metrics, and what it takes to train it further
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Unseen:
    """What a school's students do not learn, and are calibrated on."""

    records: Sequence[Record]  # a school that trains further has learnt these
    requests: Sequence[str] = ()  # without answers. It has learnt them too, where they are few


def calibrated(school: School, size: Size, is_rounded: bool, unseen: Unseen) -> Student:
    """One that was trained further keeps what there are no rows left to measure."""
    raw, frame, fallback = student_of(school, size, is_rounded), school.frame, school.fallback
    earlier = school.before and calibrated(school.before, size, is_rounded, unseen).calibration
    records = (
        []
        if earlier
        else [unseen.records[x] for x in sample_indices(len(unseen.records), _MOST_ROWS)]
    )
    is_learnt = earlier and len(unseen.requests) < ENOUGH_FOR_A_RATE
    requests = [*map(request_of, records), *(() if is_learnt else unseen.requests)]
    due = [row and frame.write(row) for row in map(frame.read, records)]

    def make(folder: Path) -> None:
        model = LlamaForCausalLM.from_pretrained(raw.model.folder, dtype=torch.float32)
        speller = Speller(raw.tokenizer, frame, school.fallback_reply)
        longest = max(len(frame.write(row).encode()) for row in school.probed) + 1
        replies, found = replies_to(model, speller, requests, longest), earlier or Calibration()
        if fallback and replies:
            found = replace(found, scale=scale_for(replies, fallback.rate))
        if records:
            rights = [x.text == right for x, right in zip(replies, due, strict=False)]
            temperature = temperature_for(replies[: len(due)], rights, found.scale)
            found = replace(found, temperature=temperature)
        found.apply(model, speller, is_rounded)
        write_json(folder / _CALIBRATION, asdict(found))
        _save(model, raw.tokenizer, speller, school, folder)

    inputs = {
        "version": VERSION,
        "student": raw.model.key,
        "rows": fingerprint([requests, due]),
        "rate": fallback and fallback.rate,
        "earlier": earlier,
    }
    entry = school.store.get("calibrated", inputs, make, f"the {size.shape} model's confidence")
    calibration = Calibration(**read_json(entry.path / _CALIBRATION))
    return replace(raw, model=_saved(entry), calibration=calibration)


def student_of(school: School, size: Size, is_rounded: bool) -> Student:
    """With `is_rounded`, it ends on Q4_0's grid."""
    before, store = school.before, school.store
    start = student_of(before, size, is_rounded) if before else None
    inputs = {
        "version": VERSION,
        "pool": school.pool.key,
        "size": size,
        "tokens": school.budget.student,
        "rounded": is_rounded,
        "fallback": school.fallback_reply,
        "start": start and start.model.key,
    }

    def make(folder: Path) -> None:
        _teach(school, size, is_rounded, start, store.work_folder("student", inputs), folder)
        release_memory()

    entry = store.get("student", inputs, make, f"the {size.shape} model", varying="model")
    result = from_json(TrainResult, read_json(entry.path / _SUMMARY))
    result.reused, result.key = entry.reused, entry.key
    return Student(_saved(entry), load_tokenizer(entry.path / "model"), result, entry.path)


def _teach(
    school: School, size: Size, is_rounded: bool, start: Student | None, work: Path, folder: Path
) -> None:
    frame, hardware, pool = school.frame, school.hardware, school.pooled()
    fallback = school.fallback_reply
    school.varier.take_values(pool.rows)
    if start:
        tokenizer = start.tokenizer
    else:
        rows = [x for x, sure in zip(pool.rows, pool.confidence, strict=True) if sure]
        requests = [row.request for row in rows[: pool.own] + rows]
        a_word = _TOKENS_A_RARE_WORD if school.has_little_text else _TOKENS_A_WORD
        tokens = min(size.tokens, 400 + a_word * school.words)
        tokenizer = new_tokenizer(frame, requests, tokens, school.encoder, fallback)
    speller = Speller(tokenizer, frame, fallback)
    lessons = Lessons(pool, school.varier, speller, school.seed + bool(start))
    longest = sorted((row.request for row in pool.rows[: pool.own]), key=len)[-20:]
    torch.manual_seed(school.seed)
    context = max(_CONTEXT, *(2 * len(speller(request)) for request in longest))
    model = new_student(size.shape, tokenizer, context, fallback)
    weight = weight_of_meaning(frame, school.has_little_text)
    objective = Learning(model, hardware.device, pool.meanings.shape[1], len(frame.fields), weight)
    optimizer = StudentOptimizer(
        model,
        [objective.meaning.weight, objective.tagging.weight],
        speller.features(school.encoder, school.varier.lexicon),
        speller.twins(),
        hardware.dtype,
        _STUDENT_AGAIN_RATE if start else 1.0,
    )
    steps = math.ceil(size.effort * school.budget.student / lessons.step_tokens)
    lessons.whole_from = steps - math.ceil(_WHOLE_SOFTMAX * steps)
    if is_rounded:
        optimizer.rounds_from = steps - math.ceil(_ROUNDED * steps * (2 if start else 1))
    if start:
        saved = load_file(start.folder / WEIGHTS)
        optimizer.load_latents([saved[str(at)] for at in range(len(saved))])
    console.say(
        f"Training {count_parameters(model):,} parameters for {steps:,} steps, "
        f"on {hardware.device} in {hardware.precision}."
    )
    schedule = OptimizerConfig(schedule="wsd", warmup_ratio=0.02, decay_ratio=0.8)
    progress = fit(objective, optimizer, lessons.step, steps, hardware, work, schedule)
    result = summarize(progress, hardware, count_parameters(model))
    result.examples = len(school.distinct)
    history = progress.history[:: -(steps // 200 + 1)][::-1]
    if start:
        done = start.result
        history = read_metrics(start.folder) + [
            x | {"step": x["step"] + done.steps} for x in history
        ]
        for name in ("steps", "tokens", "seconds"):
            setattr(result, name, getattr(result, name) + getattr(done, name))
    write_json(folder / _SUMMARY, finite(asdict(result)))
    write_text(folder / METRICS_FILE, "".join(map(json_line, history)))
    latents = {str(at): x.detach().cpu() for at, x in enumerate(optimizer.latents())}
    save_file(latents, folder / WEIGHTS)
    _save(model, tokenizer, speller, school, folder)


def _save(model: Any, tokenizer: Any, speller: Speller, school: School, folder: Path) -> None:
    ids = [speller.start, *speller(school.rows[0].request), speller.reply]
    Witness.of(model, ids, "").save(folder / WITNESS_FILE)
    save_model(model, tokenizer, folder / "model")


def _saved(entry: Entry) -> SavedModel:
    return SavedModel(entry.path / "model", entry.key, entry.path / WITNESS_FILE)
