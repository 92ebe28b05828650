"""What a row's keys say: its shape, and whether it is marked not to be trained.

Each is obeyed, or stops the run. Passing over one would teach the model a wrong answer.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from cogexp.core.config.data import ROLES
from cogexp.core.errors import DataError
from cogexp.data.read.rows import BadRow, as_text, is_blank, simplify, structured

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

_CHOSEN = ("chosen", "chosen_response", "preferred_output")
# These count only where no column has one of the role's names in ROLES.
_FALLBACKS = {
    "instruction": (
        *("instructions", "prompts", "questions", "query", "user", "human", "problem"),
        *("request", "user_input", "user_message", "input_text", "inputs", "q"),
    ),
    "input": ("passage",),
    "output": (
        *("outputs", "responses", "assistant", "reply", "solution", "target", "targets"),
        *("assistant_response", "expected_output", "output_text", "target_text", "answers", "a"),
        *_CHOSEN,
    ),
    "messages": ("chat", "dialog", "dialogue", "turns"),
    "text": ("content", "document", "body"),
}
# Each shape's roles: those that it needs, then those that it may have.
_SHAPES = {
    "chat": (("messages",), ("system", "tools", "output", "rejected")),
    "instruction": (("instruction", "output"), ("input", "system", "history", "tools", "rejected")),
    "text": (("text",), ()),
}
ASKED = ("instruction", "input", "system", "history", "messages", "tools")
_BESIDE_A_TASK = {"label", "labels", "summary", "role"}
_KNOWN = {name for table in (ROLES, _FALLBACKS) for names in table.values() for name in names}
_KNOWN |= {"label", "category", "intent"}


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


class UnknownShape(DataError):
    """The columns do not say what to train on. `open_roles` lists the columns each might have."""

    def __init__(self, message: str, open_roles: Mapping[str, Sequence[str]] | None = None) -> None:
        super().__init__(message)
        self.open_roles = open_roles or {}


@dataclass(frozen=True)
class Layout:
    shape: str  # "chat", "instruction" or "text"
    columns: Mapping[str, str]  # role -> column name, or dotted path
    unused: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # the columns that can say that a row is not to be trained
    joined: Mapping[str, Sequence[str]] = field(default_factory=dict)  # role -> those in "a+b"

    def parts(self, role: str) -> Sequence[str]:
        return self.joined.get(role) or ([self.columns[role]] if role in self.columns else [])

    @cached_property
    def asked(self) -> dict[str, str]:
        """The columns that the model reads."""
        return {} if self.shape == "text" else {r: x for r, x in self.columns.items() if r in ASKED}

    @cached_property
    def description(self) -> str:
        used = ", ".join(
            role if simplify(column) == role else f'{role} from "{column}"'
            for role in ROLES
            if (column := self.columns.get(role))
        )
        unused = f"; not used: {listed(self.unused)}" if self.unused else ""
        return f"{self.shape} ({used}{unused})"


def count_known(names: Iterable[str], chosen: Mapping[str, str]) -> int:
    """How many of `names` have a meaning as columns."""
    named = {simplify(part) for path in chosen.values() for part in _named_in(path)}
    return len({simplify(name) for name in names if len(name) < 200} & (_KNOWN | named) - {""})


def names_an_answer(name: str) -> bool:
    return bool(_candidates("output", [name]))


def _named_in(path: str) -> list[str]:
    return [path, *(part.split(".")[0] for part in path.split("+"))]


def has_some(path: str, names: Iterable[str]) -> bool:
    """Whether `names` has the column of a path, or one of those that it joins."""
    return not set(map(simplify, _named_in(path))).isdisjoint(map(simplify, names))


def recognise(names: Sequence[str], chosen: Mapping[str, str], needs_answer: bool = True) -> Layout:
    """The layout of a row with these columns. `chosen` is data.columns, and has the last word."""
    joined = {role: _locate_all(role, path, names) for role, path in chosen.items() if path}
    given = {role: "+".join(parts) for role, parts in joined.items()}
    taken = {part for parts in joined.values() for part in parts}
    free = [name for name in names if name not in taken]
    found = {role: _candidates(role, free) for role in ROLES if role not in chosen}
    found |= {role: [column] for role, column in given.items()}
    if not found.get("instruction") and "input" not in given:
        found["instruction"] = found.pop("input", [])[:1]  # of input and context, the input asks
        rest = [name for name in free if name not in found["instruction"]]
        found["input"] = [] if "input" in chosen else _candidates("input", rest)
    preferred = [name for name in found.get("output", []) if simplify(name) in _CHOSEN]
    if preferred and not (found["instruction"] or found.get("messages") or "output" in given):
        found["messages"], found["output"] = preferred, []  # each ending repeats the prompt
    shape = _shape(found, given, names, needs_answer)
    columns = {}
    for role in (*_SHAPES[shape][0], *_SHAPES[shape][1]):
        candidates = found.get(role, [])
        if len(candidates) > 1 and (shape, role) != ("chat", "output"):
            raise UnknownShape(
                f"{' and '.join(f'{name!r}' for name in candidates[:12])} could each be the "
                f"{role}. The columns are: {listed(names)}.",
                {role: candidates},
            )
        if len(candidates) == 1:
            columns[role] = candidates[0]
    paths = [path for role, column in columns.items() for path in joined.get(role, [column])]
    used = {part for path in paths for part in (path, path.split(".")[0])}
    rest = [name for name in names if name not in used]
    flags = [name for name in rest if simplify(name) in (*TRAINS, *MASKS, "kto_tag")]
    flags = found.get("keep", []) if "keep" in chosen else flags
    unused = tuple(name for name in rest if name not in flags)
    return Layout(
        shape, columns, unused, tuple(flags), {r: joined[r] for r in joined if r in columns}
    )


def cell(cells: Mapping[str, Any], path: str) -> Any:
    """The value in a column, or at a dotted path such as answers.text.0. None where absent."""
    if path in cells:
        return cells[path]
    first, *steps = path.split(".")
    value = cells.get(first)
    for step in steps:
        value = structured(value, first) if value else None
        if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _candidates(role: str, names: Sequence[str]) -> list[str]:
    for known in (ROLES[role], _FALLBACKS.get(role, ())):
        if matches := [name for name in names if simplify(name) in known]:
            return sorted(matches, key=lambda name: known.index(simplify(name)))
    return []


def _locate_all(role: str, path: str, names: Sequence[str]) -> list[str]:
    """The columns in "title+body". A name may have a plus of its own, so the longest goes first."""
    pieces, found = path.split("+"), list[str]()
    while pieces:
        for end in range(len(pieces), 0, -1):
            if column := _locate("+".join(pieces[:end]), names):
                break
        else:
            raise UnknownShape(
                f"data.columns.{role}={path} names no column{f' {pieces[0]}' * ('+' in path)}. "
                f"The columns are: {listed(names)}."
            )
        found, pieces = [*found, column], pieces[end:]
    return found


def _locate(path: str, names: Sequence[str]) -> str | None:
    first, dot, rest = path.partition(".")
    for wanted, suffix in [(path, ""), (first, dot + rest)][: 1 if "+" in rest else 2]:
        if wanted in names:
            return wanted + suffix
        for name in names:
            if simplify(name) == simplify(wanted) and name.count("+") >= wanted.count("+"):
                return name + suffix
    return None


def _shape(
    found: Mapping[str, list[str]],
    given: Mapping[str, str],
    names: Sequence[str],
    needs_answer: bool,
) -> str:
    asked_for = [shape for shape, (needed, _) in _SHAPES.items() if given.keys() & needed]
    if "messages" in given and not given.keys() & {"instruction", "text"}:
        return "chat"
    if len(asked_for) > 1:
        raise UnknownShape(
            f"data.columns asks for both the {asked_for[0]} and the {asked_for[1]} shape. Keep one."
        )
    half = [role for role in ("instruction", "output") if found.get(role)]
    simple = set(map(simplify, names))
    for shape in asked_for or _SHAPES:
        # Text beside half of a question and its answer is more likely the other half.
        doubtful = shape == "text" and not asked_for and (half or simple & _BESIDE_A_TASK)
        if all(found.get(role) for role in _SHAPES[shape][0]) and not doubtful:
            return shape
    if found.get("instruction") and not needs_answer:
        return "instruction"
    if "role" in simple and not half:
        raise UnknownShape(
            f"each row is one turn (the columns are: {listed(names)}). Put each chat's turns in "
            'one row, as {"messages": [turn, turn, …]}.'
        )
    taken = {name for role in half for name in found[role]}
    missing = [role for role in ("instruction", "output") if role not in half]
    raise UnknownShape(
        f"no column is named as the {' or the '.join(missing)}. The columns are: {listed(names)}.",
        {role: [name for name in names if name not in taken] for role in missing},
    )


def override(role: str, *columns: str) -> str:
    pieces = "+".join(columns).split("+")
    name = "+".join(x if re.fullmatch(r"[A-Za-z0-9_.]+", x) else simplify(x) for x in pieces)
    if not name.isascii():  # Hydra takes other letters only in quotes
        return f"\"+data.columns.{role}='{name}'\""
    return f"+data.columns.{role}={name}"


def listed(names: Sequence[str]) -> str:
    shown = [name if len(name) <= 40 else name[:40] + "…" for name in names[:12]]
    return ", ".join(shown + ["…"] * (len(names) > 12)) or "none"
