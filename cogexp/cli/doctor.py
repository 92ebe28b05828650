"""`cogexp doctor`: why a GGUF file misbehaves."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cogexp.cli.arguments import gpu_layers
from cogexp.core import console
from cogexp.core.errors import ConfigError
from cogexp.core.files import write_text
from cogexp.doctor.findings import Diagnosis

if TYPE_CHECKING:
    from cogexp.doctor.examined_file import Settings

_LARGEST_COUNT = 1 << 24
_LOOK_CLOSER = "If it still misbehaves, add --reference with the original model: that shows more."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="GGUF", help="for a split model, any one of its shards")
    add("--reference", metavar="GGUF_OR_MODEL", help="a better GGUF, or the original model")
    add("--fix", type=Path, metavar="OUT", help="write a copy with repaired metadata")
    add("--prompt", metavar="TEXT", help="a user's message that fails, without template markers")
    add("--context", type=_count(1), metavar="N", help="the context size at which it fails")
    add("--batch", type=_count(1), metavar="N", help="the batch size at which it fails")
    add("--threads", type=_count(1, 1024), metavar="N", help="default: the physical cores")
    add("--gpu-layers", type=gpu_layers, default="auto", metavar="N", help="default: auto")
    add("--timeout", type=_seconds, metavar="S", help="for each step; default: 120, plus 60 a GB")
    add("--log", type=Path, metavar="FILE", help="save llama.cpp's log of every step")
    add("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "Exit status: 0 if every file is healthy, 1 for a fault, 2 for a wrong call."


def run(options: argparse.Namespace) -> int:
    from cogexp.doctor.findings import show

    diagnoses, footer = diagnose(options)
    if all(diagnosis.healthy for diagnosis in diagnoses) and not options.reference:
        footer = f"{footer} {_LOOK_CLOSER}".lstrip()
    if options.json:
        print(json.dumps([diagnosis.to_json() for diagnosis in diagnoses], indent=2), flush=True)
    else:
        print(show(diagnoses), flush=True)
    if footer:
        console.say(f"\n{footer}")
    decisive = diagnoses[-1:] if options.fix else diagnoses
    return 0 if all(diagnosis.healthy for diagnosis in decisive) else 1


def diagnose(options: argparse.Namespace) -> tuple[list[Diagnosis], str]:
    """Each file's diagnosis, and a closing word."""
    from cogexp.doctor.examine import Settings, examine, opened

    if options.fix and len(options.files) > 1:
        raise ConfigError("--fix repairs one file at a time.")
    _check_log(options)
    settings = Settings(
        prompt=options.prompt,
        context=options.context,
        batch=options.batch,
        threads=options.threads,
        gpu_layers=options.gpu_layers,
        timeout=options.timeout,
    )
    if options.fix:
        diagnoses, footer = _fix(options, settings)
    else:
        with opened(options.reference) as reference:
            diagnoses = [examine(file, reference, settings) for file in options.files]
        fixable = any(diagnosis.repair and not diagnosis.healthy for diagnosis in diagnoses)
        footer = "Add --fix OUT to write a repaired copy." if fixable else ""
    if options.log:
        lines = [line for each in diagnoses for line in (f"=== {each.file}", *each.log)]
        write_text(options.log, console.printable("\n".join(lines)) + "\n")
    return diagnoses, footer


def _fix(options: argparse.Namespace, settings: "Settings") -> tuple[list[Diagnosis], str]:
    from cogexp.doctor.fix import fix

    target = options.fix.expanduser()
    repair = fix(options.files[0], target, options.reference, settings)
    if repair.copy is None:
        return [repair.original], f"{target} was not written: other metadata would repair nothing."
    state = "is healthy" if repair.copy.healthy else "still has a fault"
    footer = f"Wrote {target}, changing {', '.join(repair.keys)}. It {state}."
    return [repair.original, repair.copy], footer


def _check_log(options: argparse.Namespace) -> None:
    log = options.log
    if log is None:
        return
    named = [Path(name) for name in (*options.files, options.reference, options.fix) if name]
    if log.is_dir() or log.suffix == ".gguf" or log.resolve() in map(Path.resolve, named):
        raise ConfigError(f"--log {log}: name a text file, not a folder or a model.")


def _count(least: int, most: int = _LARGEST_COUNT) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return count


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,6}", text) or not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("give a number of seconds above 0")
    return float(text)
