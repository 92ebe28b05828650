"""`cogexp doctor`: why a GGUF file misbehaves."""

import argparse
import json

from cogexp.api.options import DoctorOptions
from cogexp.api.tools import diagnose_files
from cogexp.cli.arguments import add_runtime, keywords
from cogexp.core import console
from cogexp.doctor.findings import show

_LOOK_CLOSER = "If it still misbehaves, add --reference with the model that it was made from."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="GGUF", help="or a run; of a split model, any one shard")
    add("--reference", metavar="GGUF_OR_MODEL", help="a better GGUF, or the original model")
    add("--fix", metavar="OUT", help="write a copy with repaired metadata")
    add("--prompt", metavar="TEXT", help="a user's message that fails, without template markers")
    add("--context", type=int, metavar="N", help="the context size at which it fails")
    add("--batch", type=int, metavar="N", help="the batch size at which it fails")
    add_runtime(parser)
    add("--timeout", type=float, metavar="S", help="for each step; default: 120, plus 60 a GB")
    add("--log", metavar="FILE", help="save llama.cpp's log of every step")
    add("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "Exit status: 0 if every file is healthy, 1 for a fault, 2 for a wrong call."


def run(options: argparse.Namespace) -> int:
    chosen = DoctorOptions.of(keywords(options, "files"))
    diagnoses, footer = diagnose_files(options.files, chosen)
    if not options.fix and any(each.repair and not each.healthy for each in diagnoses):
        footer = "Add --fix OUT to write a repaired copy."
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
