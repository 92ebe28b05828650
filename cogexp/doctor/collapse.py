"""The doctor's part in a training run: explaining a level whose scores have collapsed."""

from collections.abc import Sequence

from cogexp.doctor import damage, tensors
from cogexp.doctor.examined_file import ExaminedFile
from cogexp.doctor.findings import Cause, Finding
from cogexp.metrics import METRICS, Metric
from cogexp.results import QuantResult

_LEAST_ACCURACY_LOST = 0.2


def collapsed(quant: QuantResult, reference: QuantResult) -> bool:
    """Whether a level has lost most of what the reference can do, and not merely some of it."""
    return bool(_losses(quant, reference))


def held_out_damage(
    quant: QuantResult, quants: Sequence[QuantResult], examined: ExaminedFile
) -> Finding:
    """The last check of a collapsed level: with all else ruled out, rounding did it."""
    reference, *levels = quants
    worst = damage.worst_tensors(tensors.deviations(examined.shards, examined.sound_shards))
    evidence = (
        f"On the held-out examples, {' and '.join(_losses(quant, reference))}. Its tokenizer and "
        f"metadata equal {reference.level}'s, and its tensors are finite. {worst}"
    )
    holding = [level for level in levels if not collapsed(level, reference)]
    if not holding:
        remedy = (
            f"No quantized level of this run holds up. Use {reference.level}, or add a higher one."
        )
        return Finding(Cause.QUANTIZATION_DAMAGE, evidence, remedy)
    best = min(holding, key=lambda level: level.bytes)
    score = ""
    if (metric := _task_metric(reference)) and metric.of(best) is not None:
        score = f", with a {metric.title} of {metric.of(best):.0%}"
    elif best.eval_loss is not None:
        score = f", with a loss of {best.eval_loss:.2f}"
    remedy = f"{best.level} is the smallest level of this run that holds up{score}."
    return Finding(Cause.QUANTIZATION_DAMAGE, evidence, remedy)


def _losses(quant: QuantResult, reference: QuantResult) -> list[str]:
    found = []
    ours, theirs = quant.eval_loss, reference.eval_loss
    if theirs is not None and ours is None:
        found.append("its loss is not a number")
    elif theirs is not None and ours is not None and ours - theirs > damage.DAMAGED_KLD:
        found.append(f"its loss is {ours:.2f} ({reference.level}: {theirs:.2f})")
    elif quant.kld is not None and quant.kld > damage.DAMAGED_KLD:
        found.append(f"its KL divergence from {reference.level} is {quant.kld:.2f}")
    if (metric := _task_metric(reference)) and metric.of(quant) is not None:
        ours, theirs = metric.of(quant), metric.of(reference)
        if theirs - ours >= max(theirs / 2, _LEAST_ACCURACY_LOST):
            found.append(f"its {metric.title} is {ours:.0%} ({reference.level}: {theirs:.0%})")
    return found


def _task_metric(reference: QuantResult) -> Metric | None:
    return METRICS.get(next(iter(reference.scores), ""))
