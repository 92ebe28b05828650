"""Weights that no longer give the reference's predictions."""

import math

from cogexp.doctor import tensors
from cogexp.doctor.examined_file import ExaminedFile
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.doctor.samples import TEXT
from cogexp.llama import probe
from cogexp.llama.header import Header, bits_per_weight
from cogexp.llama.quantizer import quantize_file

# At this divergence, text that the reference finds likely is half as likely, token by token.
DAMAGED_KLD = math.log(2)
_UNQUANTIZED_KLD = 0.02  # BF16's rounding costs under a tenth of this
_UNQUANTIZED_BITS = 16
# The levels to try, each with the bits a weight of its main type.
_LADDER = {
    "Q2_K": 2.625,
    "Q3_K_M": 3.4375,
    "Q4_K_M": 4.5,
    "Q5_K_M": 5.5,
    "Q6_K": 6.5625,
    "Q8_0": 8.5,
}
_HEAD, _EMBEDDINGS = "output.weight", "token_embd.weight"


def same_tensors(examined: ExaminedFile) -> Finding | None:
    """llama.cpp does without some tensors in silence, such as the output layer and biases."""
    if not examined.sound_header:
        return None
    theirs = tensors.located(examined.sound_shards)
    missing = [name for name in theirs if name not in examined.tensors]
    if _HEAD in missing and _EMBEDDINGS in theirs:
        error = tensors.relative_error(theirs[_HEAD], theirs[_EMBEDDINGS])
        if error is not None and error < 0.2:  # the reference only spells out a tied head
            missing.remove(_HEAD)
    if not missing or examined.divergence.kld == 0:
        return None
    return Finding(
        Cause.BAD_TENSORS,
        f"The reference has tensors that this file lacks: {some(list(map(quote, missing)))}. "
        f"llama.cpp runs without them, and {_measured(examined)}.",
        "Export the model again from the reference.",
    )


def same_predictions(examined: ExaminedFile) -> Finding | None:
    if not examined.sound_header:
        return None
    kld = examined.divergence.kld
    examined.observe("KL divergence", f"{kld:.3f}")
    quantized = main_bits(examined.shards) < _UNQUANTIZED_BITS
    if kld <= (DAMAGED_KLD if quantized else _UNQUANTIZED_KLD):
        return None
    if main_bits(examined.sound_shards) < main_bits(examined.shards):
        evidence = f"The reference is quantized further than this file, and {_measured(examined)}."
        remedy = "Give --reference the better of the two."
        return Finding(Cause.QUANTIZATION_DAMAGE, evidence, remedy, fault=False)
    found = tensors.deviations(examined.shards, examined.sound_shards)
    odd = [deviation for deviation in found if deviation.beyond_rounding]
    exact = [item for item in found if tensors.bits(item.tensor) >= _UNQUANTIZED_BITS]
    # Training moves every weight, while a fault or a quantizer leaves at least the norms alone.
    if exact and all(item.error > 0 for item in exact) and min(i.error for i in exact) < 0.5:
        return Finding(
            Cause.BAD_TENSORS,
            f"Every tensor differs from the reference's, even those that are never quantized, and "
            f"{_measured(examined)}. This looks like another checkpoint, such as a fine-tune.",
            "Give --reference the checkpoint that this file was made from.",
            fault=False,
        )
    if not quantized:
        return _altered(examined, odd, found)
    evidence = (
        f"At {bits_per_weight(examined.shards):.2f} bits a weight, {_measured(examined)} (the "
        f"limit is {DAMAGED_KLD:.2f}). {worst_tensors(odd or found)}"
    )
    if odd:
        evidence += " That is more than rounding explains."
    return Finding(Cause.QUANTIZATION_DAMAGE, evidence, _level_that_holds(examined, bool(odd)))


def _altered(
    examined: ExaminedFile, odd: list[tensors.Deviation], found: list[tensors.Deviation]
) -> Finding | None:
    if not odd and examined.divergence.kld <= DAMAGED_KLD:
        return None
    return Finding(
        Cause.BAD_TENSORS,
        f"The file is not quantized, yet {_measured(examined)}. {len(odd)} of {len(found)} tensors "
        f"differ by more than rounding. {worst_tensors(odd or found)}",
        "If the reference is the checkpoint that this file was made from, export it again.",
    )


def worst_tensors(found: list[tensors.Deviation]) -> str:
    return f"Worst tensors: {', '.join(map(str, found[:3]))}." if found else ""


def main_bits(shards: list[Header]) -> float:
    """The bits a weight of the narrowest type that holds a twentieth of the weights."""
    ordered = sorted((t for shard in shards for t in shard.tensors), key=tensors.bits)
    left = sum(tensor.elements for tensor in ordered) / 20
    for tensor in ordered:
        left -= tensor.elements
        if left <= 0:
            return tensors.bits(tensor)
    return _UNQUANTIZED_BITS


def _measured(examined: ExaminedFile) -> str:
    divergence = examined.divergence
    return (
        f"its KL divergence from the reference is {divergence.kld:.2f}, with the same top token "
        f"{divergence.top1_agreement:.0%} of the time"
    )


def _level_that_holds(examined: ExaminedFile, own_level_too: bool) -> str:
    """Quantize the reference, from this file's level upwards, until the damage ends."""
    own, top = main_bits(examined.shards), main_bits(examined.sound_shards)
    if top < _UNQUANTIZED_BITS:
        return "Use the reference. With an unquantized one, the levels between are tried too."
    target, failed = examined.scratch / "level.gguf", list[str]()
    subject = probe.Subject(target, examined.runtime)
    for level, width in _LADDER.items():
        if width < own or (width == own and not own_level_too):
            continue
        doing = f"quantizing the reference to {level}"
        target.unlink(missing_ok=True)
        examined.attempt(doing, quantize_file, examined.sound.path, target, level)
        result = examined.attempt(f"scoring {level}", probe.diverge, subject, examined.sound, TEXT)
        if result and result.kld <= DAMAGED_KLD:
            others = f", after {', '.join(failed)}" if failed else ""
            return (
                f"Quantize the reference to {level}: it is the lowest level tried that holds up, "
                f"with a KL divergence of {result.kld:.2f}{others}."
            )
        failed.append(f"{level} at {result.kld:.2f}" if result else f"{level}, which failed")
    tried = f" ({', '.join(failed)})" if failed else ""
    return f"No level holds up{tried}. Use the reference unquantized."
