"""Tuned files against those of llama-imatrix and llama-quantize, judged by llama-perplexity.

    python scripts/bench_tuned.py DATA_FOLDER --levels Q4_0 Q2_K --texts test later shakespeare

Both sides are given the first 64 × 512 tokens of WikiText-2's valid.txt. Each text is scored on its
first 16 × 512 tokens: `test` is WikiText-2's test.txt, and `later` is its second half. The first
level's time includes what all levels share. llama.cpp's three programs must be on PATH.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from bench_imatrix import Bench

from cogexp import console
from cogexp.config.quantizing import QuantizingConfig
from cogexp.libraries import quieten

CALIBRATION_CHUNKS = 64
TEXTS = ("test", "later", "shakespeare")


def texts_for(bench: Bench, data: Path) -> dict[str, Path]:
    whole, later = bench.test.read_text(encoding="utf-8"), bench.folder / "later.txt"
    later.write_text(whole[len(whole) // 2 :], encoding="utf-8")
    return dict(zip(TEXTS, (bench.test, later, data / "shakespeare.txt"), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path, help="the folder with wikitext-2/ and shakespeare.txt")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--levels", nargs="+", default=["Q4_0", "Q4_K_M", "Q2_K"])
    add("--texts", nargs="+", choices=TEXTS, default=["test"])
    add("--tokens", type=int, default=QuantizingConfig().tuning_tokens)
    add("--sized", action="store_true", help="also try gguf_eval.target_mb at each level's size")
    add("--work", type=Path, default=Path("outputs/bench_imatrix"))
    args = parser.parse_args()
    quieten()
    bench = Bench(args.data / "wikitext-2", args.model, args.work, CALIBRATION_CHUNKS)
    texts = texts_for(bench, args.data)
    cfg = QuantizingConfig(method="tuned", tuning_tokens=args.tokens)
    header = ["file", "text", "KL ours", "KL theirs", "ratio", "size ratio", "minutes"]
    for level in args.levels:
        theirs, rows = bench.theirs(level), []
        size = theirs.stat().st_size
        sized = replace(cfg, target_mb=size / 1e6)
        for name, keys in [(level, cfg), *[(sized.sized_level, sized)] * args.sized]:
            started = time.perf_counter()
            ours = bench.ours(name, keys)
            minutes = (time.perf_counter() - started) / 60
            for text in args.texts:
                our_kl, their_kl = (bench.divergence(file, texts[text]) for file in (ours, theirs))
                figures = (our_kl, their_kl, our_kl / their_kl, ours.stat().st_size / size)
                rows.append([name, text, *(f"{x:.4f}" for x in figures), f"{minutes:.1f}"])
        print(console.table(header, rows, left=2), flush=True)


if __name__ == "__main__":
    main()
