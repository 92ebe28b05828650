"""Compare `cogexp evaluate --text` with llama-perplexity: the same figures, in how much time?

python scripts/bench_perplexity.py F16.gguf Q4_0.gguf wiki.test.txt
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cogexp.core import console
from cogexp.runtime.llama.jobs import default_threads


def timed(*command: object) -> tuple[subprocess.CompletedProcess[str], float]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done, time.perf_counter() - start


def figure(done: subprocess.CompletedProcess[str], label: str) -> float:
    match = re.search(label + r"\s*[:=]\s*([\d.]+)", done.stdout + done.stderr)
    if match is None:
        sys.exit(f"llama-perplexity printed no {label!r}.")
    return float(match[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("reference", "quantized", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    if not shutil.which("llama-perplexity"):
        sys.exit("llama-perplexity is not on PATH; conda-forge's llama.cpp package has it.")

    common = ["--chunks", options.chunks, "--threads", options.threads]
    peer = ["llama-perplexity", "-f", options.text, *common]
    own = [sys.executable, "-m", "cogexp", "evaluate", "--json", "--text", options.text, *common]
    with tempfile.TemporaryDirectory() as folder:
        saved = ["--kl-divergence-base", Path(folder) / "logits"]
        base, saving = timed(*peer, "-m", options.reference, *saved)
        compared, comparing = timed(*peer, "-m", options.quantized, *saved, "--kl-divergence")
    both, both_seconds = timed(*own, options.quantized, "--reference", options.reference)
    plain, plain_seconds = timed(*peer, "-m", options.quantized)
    _, alone_seconds = timed(*own, options.quantized)

    reference, quantized = json.loads(both.stdout)
    rows = [  # name, ours, theirs, the lowest and highest ratio that pass
        ("perplexity, reference", reference["perplexity"], figure(base, "PPL"), 0.995, 1.005),
        ("perplexity, quantized", quantized["perplexity"], figure(plain, "PPL"), 0.995, 1.005),
        ("KL divergence", quantized["kld"], figure(compared, r"Mean\s+KLD"), 0.97, 1.03),
        (
            "same top token, %",
            100 * quantized["top1_agreement"],
            figure(compared, "Same top p"),
            0.98,
            1.02,
        ),
        ("seconds, both files", both_seconds, saving + comparing, 0, 1.2),
        ("seconds, perplexity alone", alone_seconds, plain_seconds, 0, 1.2),
    ]
    passed = [low <= ours / theirs <= high for _, ours, theirs, low, high in rows]
    cells = [
        [name, f"{ours:.5g}", f"{theirs:.5g}", f"{ours / theirs:.4f}", "" if good else "missed"]
        for (name, ours, theirs, *_), good in zip(rows, passed, strict=True)
    ]
    print(console.table(["", "cogexp", "llama-perplexity", "ratio", ""], cells))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
