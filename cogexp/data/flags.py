"""Keys that say "do not train this", on a row, a turn or a part of a turn.

Each is obeyed, or stops the run. Passing over one would teach the model a wrong answer.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cogexp.data.rows import BadRow
from cogexp.data.values import as_text, is_blank, simplify

# Trained unless false or 0.
TRAINS = (
    *("weight", "train", "training", "trainable", "train_on", "train_turn", "should_train"),
    *("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss"),
    *("sample_weight", "learn", "keep"),
)
# Trained unless true or 1.
MASKS = ("masked", "mask", "skip", "ignore", "exclude", "no_loss", "no_train", "do_not_train")
# A verdict on the answer, in unpaired preference data.
VERDICTS = ("label", "kto_tag")
_SOUNDS_LIKE_ONE = re.compile(r"(^|_)(train(ed|ing|able)?|loss|mask(ed)?|skip|ignored?)(_|$)")
_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def is_trained(holder: Mapping[str, Any], understood: tuple[str, ...] = ()) -> bool:
    """Of a turn or a part. `understood` names keys that the caller reads itself."""
    trained = True
    for key, value in holder.items():
        name = _flag_name(key)
        if name is None or name in understood or is_blank(value):
            continue
        if name not in (*TRAINS, *MASKS, *VERDICTS):
            raise BadRow(
                f'"{key}" may say what is not to be trained, and is not known',
                'Write "weight": 0 on such a turn',
            )
        if name not in VERDICTS or isinstance(value, bool):
            trained &= allows(key, value)
    return trained


def allows(key: str, value: Any) -> bool:
    """Whether a flag's value lets its holder be trained."""
    said = truth(value)
    if said is None:
        raise BadRow(
            f'"{key}" is {as_text(value)[:40]}, which says neither to train nor not to',
            "Write true or false",
        )
    return said != (simplify(key) in MASKS)


def truth(value: Any) -> bool | None:
    """A bool or a weight, also as a table's cell spells it. None for anything else."""
    if isinstance(value, str):
        word = value.strip().lower()
        return float(word) > 0 if re.fullmatch(r"\d*\.?\d+", word) else _WORDS.get(word)
    return value > 0 if isinstance(value, int | float) and value >= 0 else None


@lru_cache(maxsize=1024)
def _flag_name(key: str) -> str | None:
    name = simplify(key)
    return name if name in (*TRAINS, *MASKS, *VERDICTS) or _SOUNDS_LIKE_ONE.search(name) else None
