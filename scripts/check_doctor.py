"""Run `cogexp doctor` on real models: sound ones, broken ones, and files mutated at random.

    python scripts/check_doctor.py sound faults mutations [--folder DIR] [--only WORD]

The GGUF files are made in --folder, unless it has them already. Exits with 1 on any miss.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from cogexp.core.libraries import quieten
from tests.doctor.faults import FAULTS, mutated, quantized

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (INSTRUCT, "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")


def gguf(folder: Path, model: str, level: str) -> Path:
    path = folder / f"{Path(model).name}-{level}.gguf"
    if path.exists():
        return path
    if level != "F16":
        quantized(level)(gguf(folder, model, "F16"), path)
        return path
    from cogexp.core.config.shipping import QuantizingConfig
    from cogexp.core.files import share
    from cogexp.core.store import Store
    from cogexp.making.export.stage import export
    from cogexp.models.source import locate

    source = locate(model)
    share(export(source.folder, source.key, QuantizingConfig(), Store(folder / "store")).path, path)
    return path


def doctor(*arguments: Any) -> tuple[list[dict[str, Any]], float]:
    """The whole command is timed, Python's start included."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "cogexp", "doctor", "--json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if not done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout), time.perf_counter() - start


def causes(diagnosis: dict[str, Any]) -> str:
    found = diagnosis["findings"]
    return ", ".join(f["cause"] + ("" if f["fault"] else " (note)") for f in found) or "nothing"


def sound(options: argparse.Namespace, _: Path) -> Iterator[tuple[bool, str]]:
    for model in MODELS:
        for level in ("F16", "Q8_0", "Q4_K_M"):
            if options.only not in f"{model}-{level}":
                continue
            path = gguf(options.folder, model, level)
            better = ["--reference", gguf(options.folder, model, "F16")]
            for more in [[]] if level == "F16" or options.quick else [[], better]:
                [found], seconds = doctor(path, *more)
                seen = found["observations"]
                kld = f", KL {seen.get('KL divergence')}" if more else ""
                about = f"{causes(found)}; loss {seen.get('loss')}{kld}"
                yield found["healthy"], f"{seconds:5.1f} s  {path.name}: {about}"


def faults(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[bool, str]]:
    source = gguf(options.folder, INSTRUCT, "F16")
    broken, fixed = scratch / "broken.gguf", scratch / "fixed.gguf"
    for name, fault in FAULTS.items():
        if options.only not in f"{name} {fault.cause} {'structural' * fault.structural}":
            continue
        for path in (broken, fixed):
            path.unlink(missing_ok=True)
        fault.make(source, broken)
        more = ["--reference", source] if fault.reference else []
        [found], seconds = doctor(broken, *more)
        first = (found["findings"] or [{"cause": None}])[0]
        right = first["cause"] == fault.cause and not found["healthy"]
        line = f"{seconds:5.1f} s  {name}: {causes(found)}"
        if options.verbose or not right:
            line += f"\n{first.get('evidence')}\n{first.get('remedy')}"
        if fault.fixable and not options.quick:
            copy = doctor(broken, *more, "--fix", fixed)[0][-1]
            right &= copy["healthy"]
            line += f"; after --fix: {causes(copy)}"
        yield right and fault.evidence in first["evidence"], line


def mutations(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[bool, str]]:
    """A traceback or a hang ends the script."""
    from cogexp.doctor.examine import Settings, examine
    from tests.doctor.talker import save_talker

    source, path = save_talker(scratch), scratch / "mutated.gguf"
    counts: Counter[str] = Counter()
    for seed in range(options.mutations):
        path.write_bytes(mutated(source, seed))
        found = examine(path, source if seed % 4 == 0 else None, Settings(timeout=30))
        cause = "healthy" if found.healthy else str(found.findings[0].cause)
        counts[cause] += 1
        if options.verbose:
            print(seed, cause, "" if found.healthy else found.findings[0].evidence, flush=True)
    yield "timeout" not in counts, f"{options.mutations} mutations: {dict(counts.most_common())}"


def main() -> int:
    parts = {part.__name__: part for part in (sound, faults, mutations)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--folder", type=Path, default=Path("outputs/check_doctor"))
    parser.add_argument("--only", default="", help="a word of a file's or a fault's name")
    parser.add_argument("--quick", action="store_true", help="one run for each file")
    parser.add_argument("--mutations", type=int, default=100)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    quieten()
    missed = 0
    with TemporaryDirectory() as scratch:
        for name in options.parts:
            for right, line in parts[name](options, Path(scratch)):
                missed += not right
                print("ok  " if right else "MISS", line, flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
