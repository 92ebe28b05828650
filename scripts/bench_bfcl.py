"""Give the same calls, right and wrong, to cogexp's judge and to BFCL's own checker.

The checker is no dependency, and needs none of its own:

    pip install --no-deps --target /tmp/bfcl bfcl-eval
    PYTHONPATH=/tmp/bfcl python scripts/bench_bfcl.py FOLDER_OF_BFCL_FILES
"""

import argparse
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from cogexp.core import console
from cogexp.evaluate.cases import Case
from cogexp.evaluate.tool_calls.bfcl import read_bfcl
from cogexp.evaluate.tool_calls.calls import Call, CallFormat
from cogexp.evaluate.tool_calls.verdicts import judge

FORMAT = CallFormat(opening="<tool_call>", closing="</tool_call>")
CHANGES: dict[str, Callable[[Any], Any]] = {
    "other value": lambda value: other(value),
    "as text": lambda value: json.dumps(value),
    "in a list": lambda value: [value],
    "null": lambda value: None,
    "empty text": lambda value: "",
    "upper case": lambda value: deep(value, str, str.upper),
    "other punctuation": lambda value: deep(value, str, lambda text: text.replace(" ", "_") + "."),
    "1 as 1.0": lambda value: deep(value, int, float),
    "1.0 as 1": lambda value: deep(value, float, int),
    "true as 1": lambda value: deep(value, bool, int),
    "list reversed": lambda value: value[::-1] if isinstance(value, list) else value,
    "list cut": lambda value: value[:-1] if isinstance(value, list) else value,
    "inner key added": lambda value: {**value, "extra": 1} if isinstance(value, dict) else value,
}


def deep(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [deep(item, kind, change) for item in value]
    if isinstance(value, dict):
        return {key: deep(item, kind, change) for key, item in value.items()}
    return change(value) if type(value) is kind else value


def other(value: Any) -> Any:
    value = deep(deep(value, bool, lambda flag: not flag), str, lambda text: text + "x")
    return deep(deep(value, int, lambda number: number + 1), float, lambda number: number + 0.5)


def draw(option: Any, rng: random.Random) -> Any:
    """Any one of the values that an answer accepts, with optional keys sometimes left out."""
    if isinstance(option, list):
        return [draw(item, rng) for item in option]
    if not isinstance(option, dict):
        return option
    listed = {key: item if isinstance(item, list) else [item] for key, item in option.items()}
    chosen = {key: rng.choice(values or [""]) for key, values in listed.items()}
    return {key: draw(value, rng) for key, value in chosen.items() if value != ""}


def trials(case: Case, truth: list[Any], rng: random.Random) -> Iterator[tuple[str, list[Call]]]:
    yield "no call", []
    if not truth:
        yield "needless call", [Call(next(iter(case.schemas)), {})]
        return
    for _ in range(3):
        calls = [Call(name, draw(given, rng)) for item in truth for name, given in item.items()]
        yield "accepted values", calls
    first, *rest = calls
    name, arguments = first.name, first.arguments
    yield "called twice", [first, *calls]
    yield "unknown tool", [Call(name + "_x", arguments), *rest]
    for wrong in case.schemas.keys() - {name}:
        yield "other tool", [Call(wrong, arguments), *rest]
    yield "argument added", [Call(name, {**arguments, "extra": 1}), *rest]
    for key, value in arguments.items():
        without = {other_key: v for other_key, v in arguments.items() if other_key != key}
        yield "argument left out", [Call(name, without), *rest]
        for kind, change in CHANGES.items():
            if json.dumps(change(value)) != json.dumps(value):
                yield kind, [Call(name, {**arguments, key: change(value)}), *rest]


def load_checker() -> Callable[..., bool]:
    # The checker imports every vendor's client to learn whether a model may have dots in names.
    models = ModuleType("bfcl_eval.constants.model_config")
    models.MODEL_CONFIG_MAPPING = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules[models.__name__] = models
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def check(row: dict[str, Any], truth: list[Any], calls: list[Call]) -> bool:
        if not truth:  # the leaderboard's rule for irrelevance, which is outside its checker
            return not calls
        output = [{call.name: call.arguments} for call in calls]
        return ast_checker(row["function"], output, truth, Language.PYTHON, row["id"], "")["valid"]

    return check


def rows_of(path: Path) -> dict[str, Any]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {row["id"]: row for row in map(json.loads, lines)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    options = parser.parse_args()
    check, rng = load_checker(), random.Random(0)
    asked, right, differing = Counter(), Counter(), Counter()
    cases, disputed = 0, set()
    for path in sorted(options.folder.glob("*.json")):
        rows, answers = rows_of(path), rows_of(path.parent / "possible_answer" / path.name)
        for case in read_bfcl(path):
            cases += 1
            truth = answers[case.id]["ground_truth"] if answers else []
            for kind, calls in trials(case, truth, rng):
                theirs = check(rows[case.id], truth, calls)
                ours = judge(case, FORMAT, FORMAT.write(calls) or "No tool fits.")
                asked[kind] += 1
                right[kind] += theirs
                if ours.correct != theirs:
                    differing[kind] += 1
                    disputed.add(case.id)
                    if options.show:
                        print(case.id, kind, calls, f"BFCL: {theirs}; cogexp: {ours.reason}")
    if not cases:
        sys.exit(f"{options.folder} has no BFCL files.")
    table = [[kind, *(str(count[kind]) for count in (asked, right, differing))] for kind in asked]
    print(console.table(["reply", "count", "right for BFCL", "verdicts differ"], table))
    agreement = 1 - differing.total() / asked.total()
    print(f"Verdicts agree on {agreement:.2%} of {asked.total():,} replies.")
    print(f"All of a case's verdicts agree in {1 - len(disputed) / cases:.2%} of {cases} cases.")
    return 0 if len(disputed) <= 0.01 * cases else 1


if __name__ == "__main__":
    sys.exit(main())
