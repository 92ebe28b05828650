"""Weights that differ from the reference's, or no longer give its predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cogexp.doctor.examined_file import ExaminedFile
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.doctor.talk import TEXT
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.files import decoded
from cogexp.runtime.llama.header import TENSOR_TYPES, Header, TensorInfo, bits_per_weight
from cogexp.runtime.llama.quantizer import quantize_file

_WEIGHTS_SAMPLED = 1 << 20  # from each tensor, in whole rows, so that any model takes seconds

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


@dataclass(frozen=True)
class Deviation:
    tensor: TensorInfo
    error: float  # the norm of the difference, over the norm of the reference's tensor

    @property
    def beyond_rounding(self) -> bool:
        """Rounding to b bits errs by about 2 to 3 times 2^-b. This allows twice that."""
        return self.error > max(0.02, 6 * 2 ** -bits(self.tensor))

    def __str__(self) -> str:
        return f"{self.tensor.name!r} ({self.tensor.type_name}, off by {self.error:.0%})"


def bits(tensor: TensorInfo) -> float:
    _, weights, size = TENSOR_TYPES[tensor.type]
    return 8 * size / weights


def located(shards: Sequence[Header]) -> dict[str, tuple[Header, TensorInfo]]:
    return {tensor.name: (shard, tensor) for shard in shards for tensor in shard.tensors}


def deviations(shards: Sequence[Header], sound: Sequence[Header]) -> list[Deviation]:
    """For each tensor that both have in one shape and a readable type, worst first."""
    theirs = located(sound)
    errors = {
        ours[1]: relative_error(ours, theirs[name])
        for name, ours in located(shards).items()
        if name in theirs
    }
    found = [Deviation(tensor, error) for tensor, error in errors.items() if error is not None]
    return sorted(found, key=lambda deviation: -deviation.error)


def relative_error(
    ours: tuple[Header, TensorInfo], theirs: tuple[Header, TensorInfo]
) -> float | None:
    if ours[1].shape != theirs[1].shape:
        return None
    found, wanted = _values(*ours), _values(*theirs)
    if found is None or wanted is None:
        return None
    return float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) + 1e-12))


def blank(shards: Sequence[Header]) -> list[str]:
    """The weights that are nothing but zero bytes, as in a download that left holes."""
    return [
        name
        for name, (shard, tensor) in located(shards).items()
        if name.endswith(".weight") and tensor.size and not _rows(shard, tensor).any()
    ]


def _values(shard: Header, tensor: TensorInfo) -> NDArray[np.float64] | None:
    """None for an empty tensor, and for a type that cannot be decoded."""
    values = decoded(_rows(shard, tensor), tensor.type) if tensor.size else None
    return None if values is None else np.nan_to_num(values).astype(np.float64)


def _rows(shard: Header, tensor: TensorInfo) -> NDArray[np.uint8]:
    count = tensor.elements // (tensor.shape[0] if tensor.shape else 1)
    data = np.memmap(shard.path, np.uint8, "r", tensor.offset, (count, tensor.size // count))
    return np.array(data[:: -(-tensor.elements // _WEIGHTS_SAMPLED)])


def same_tensors(examined: ExaminedFile) -> Finding | None:
    """llama.cpp does without some tensors in silence, such as the output layer and biases."""
    if not examined.sound_header:
        return None
    theirs = located(examined.sound_shards)
    missing = [name for name in theirs if name not in examined.tensors]
    if _HEAD in missing and _EMBEDDINGS in theirs:
        error = relative_error(theirs[_HEAD], theirs[_EMBEDDINGS])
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
    found = deviations(examined.shards, examined.sound_shards)
    odd = [deviation for deviation in found if deviation.beyond_rounding]
    exact = [item for item in found if bits(item.tensor) >= _UNQUANTIZED_BITS]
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
    examined: ExaminedFile, odd: list[Deviation], found: list[Deviation]
) -> Finding | None:
    if not odd and examined.divergence.kld <= DAMAGED_KLD:
        return None
    return Finding(
        Cause.BAD_TENSORS,
        f"The file is not quantized, yet {_measured(examined)}. {len(odd)} of {len(found)} tensors "
        f"differ by more than rounding. {worst_tensors(odd or found)}",
        "If the reference is the checkpoint that this file was made from, export it again.",
    )


def worst_tensors(found: list[Deviation]) -> str:
    return f"Worst tensors: {', '.join(map(str, found[:3]))}." if found else ""


def main_bits(shards: list[Header]) -> float:
    """The bits a weight of the narrowest type that holds a twentieth of the weights."""
    ordered = sorted((t for shard in shards for t in shard.tensors), key=bits)
    left = sum(tensor.elements for tensor in ordered) / 20
    for tensor in ordered:
        left -= tensor.elements
        if left <= 0:
            return bits(tensor)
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
