"""Run folders with scores that a test chooses, written through cogexp.core.results."""

import math

import numpy as np
from omegaconf import OmegaConf

from cogexp.core.results import (
    METRICS_FILE,
    UNTRAINED,
    ExampleResult,
    Quality,
    QuantResult,
    RunResult,
    TrainResult,
    json_line,
    write_examples,
    write_result,
)
from cogexp.core.runs import load_runs
from cogexp.evaluate.estimates import score_of
from cogexp.flows.comparing import compare
from cogexp.report.summary import write_comparison

MEGABYTES = {"F16": 271, "Q8_0": 145, "Q4_K_M": 105, "Q4_0": 92, "Q2_K": 88}


def calls(wrong, count=128):
    """Verdicts, with the examples at the positions in `wrong` wrong."""
    wrong = set(range(wrong) if isinstance(wrong, int) else wrong)
    return [index not in wrong for index in range(count)]


def write_config(folder, overrides, defaults=None):
    """`overrides` as typed; `defaults` are keys that came from config files."""
    config = OmegaConf.create(
        {
            "seed": 0,
            "model": {"name": "org/tiny"},
            "data": {"path": "rts"},
            "optimizer": {"lr": 1e-4},
        }
    )
    for key, value in {**overrides, **(defaults or {})}.items():
        if "." in key or key not in ("optimizer", "model", "experiment"):
            OmegaConf.update(config, key, value)
    (folder / ".hydra").mkdir(parents=True)
    OmegaConf.save(config, folder / ".hydra" / "config.yaml")
    typed = [f"{key}={value}" for key, value in overrides.items()]
    OmegaConf.save(OmegaConf.create(typed), folder / ".hydra" / "overrides.yaml")


def write_run(
    folder,
    levels,
    overrides=None,
    *,
    defaults=None,
    untrained=None,
    test=None,
    key=None,
    data="held-out",
    error=None,
    losses=None,
    replies=None,
    tokens=20,
    ids=None,
    constant=None,
    test_data=None,
):
    """`levels` maps each level, F16 first, to its examples' verdicts or to their losses."""
    overrides = overrides or {}
    write_config(folder, overrides, defaults)
    (folder / "gguf").mkdir()
    key = key or repr({k: v for k, v in overrides.items() if not k.startswith("gguf_eval.")})
    train = TrainResult(60, 960, 20_000, 95.0, parameters=134_515_008, key=key)
    train.eval_loss_before, train.eval_loss = 2.0, 0.1
    result = RunResult("failed" if error else "ok", error, train, data, reference="F16")
    result.test_data, lines = test_data, []
    if constant:
        result.task.baseline = {"tool_accuracy": score_of(constant)}

    def score(level, outcomes, split="eval"):
        method = None if level in ("F16", UNTRAINED) else overrides.get("gguf_eval.method", "plain")
        made = [
            _example(level, method, split, ids[at] if ids else str(at), outcome, tokens)
            for at, outcome in enumerate(outcomes)
        ]
        for example in made:
            example.loss = (losses or {}).get(level, example.loss)
            example.reply = (replies or {}).get((level, example.id), example.reply)
        lines.extend(made)
        verdicts = [x.scores["tool_accuracy"] for x in made if x.scores]
        loss = float(np.mean([example.loss for example in made]))
        return method, Quality(
            eval_loss=loss, scores={"tool_accuracy": score_of(verdicts)} if verdicts else {}
        )

    if untrained is not None:
        result.untrained = score(UNTRAINED, untrained)[1]
    for level, outcomes in levels.items():
        method, quality = score(level, outcomes)
        quant = _quant(level, method, quality, len(outcomes))
        quant.test = score(level, test[level], "test")[1] if test else None
        (folder / quant.path).write_bytes(b"GGUF")
        result.quants.append(quant)
    write_examples(folder, lines)
    write_result(folder, result)
    _write_metrics(folder, overrides.get("optimizer.lr", 1e-4))
    return folder


def write_failed(folder, overrides, error):
    write_config(folder, overrides)
    write_result(folder, RunResult("failed", error))
    return folder


def write_sweep(folder, scores, **options):
    """A job for each learning rate and level, as Hydra makes them."""
    jobs = [(lr, level) for lr, levels in scores.items() for level in levels if level != "F16"]
    for number, (lr, level) in enumerate(jobs):
        levels = {name: scores[lr][name] for name in ("F16", level)}
        overrides = {"optimizer.lr": lr, "gguf_eval.quant": level}
        write_run(folder / str(number), levels, overrides, **options)
    return folder


def summarize(folders, out, cfg, logger=None):
    return write_comparison(compare(load_runs(folders), cfg), out, logger)


def usual_scores():
    """1e-4 is the best rate. At that rate Q4_K_M loses one call, and Q4_0 loses many."""
    wrong = {
        3e-5: [30, 30, 34, 45, 60],
        1e-4: [3, 3, 4, 30, 50],
        3e-4: [8, 8, 11, 33, 55],
    }
    return {lr: dict(zip(MEGABYTES, map(calls, row), strict=True)) for lr, row in wrong.items()}


def _example(level, method, split, id, outcome, tokens):
    example = ExampleResult(level, id, method, split=split, loss=outcome, tokens=tokens)
    if isinstance(outcome, bool):
        call = '{{"tool": "attack_unit", "args": {{"attacker_ids": [3, 4], "target_id": {}}}}}'
        example.prompt = f"have 3 and 4 take out enemy {id}"
        example.expected = call.format(id)
        example.reply = example.expected if outcome else call.format(999)
        example.correct, example.reason = outcome, None if outcome else "target_id differs"
        example.scores = {"tool_accuracy": float(outcome)}
        example.loss = 0.01 if outcome else 0.5
    return example


def _quant(level, method, quality, count):
    size = MEGABYTES[level]
    return QuantResult(
        eval_loss=quality.eval_loss,
        scores=quality.scores,
        level=level,
        method=method,
        path=f"gguf/{level}.gguf",
        bytes=size * 10**6,
        bits_per_weight=size * 16 / 271,
        fallback_tensors=180 if "K" in level else 0,
        examples=count,
        perplexity=math.exp(quality.eval_loss),
        kld=(271 / size - 1) ** 4 / 1000,
        top1_agreement=1 - (271 / size - 1) / 100,
        tokens_per_s=9000 / size,
    )


def _write_metrics(folder, lr):
    lines = [{"step": 0, "eval/loss": 2.0}]
    for step in range(1, 61):
        loss = 2 * math.exp(-step * math.sqrt(lr) * 10) + 0.02 + 0.005 * math.sin(step * 2.4)
        lines.append({"step": step, "train/loss": loss})
    lines.append({"step": 60, "eval/loss": loss + 0.02})
    (folder / METRICS_FILE).write_text("".join(map(json_line, lines)))
