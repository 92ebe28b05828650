"""Tuned files against those of llama-imatrix and llama-quantize, judged by llama-perplexity.

    python scripts/bench_tuned.py DATA_FOLDER --levels Q4_0 Q2_K --texts test later shakespeare

Both sides are given the first --chunks × 512 tokens of WikiText-2's valid.txt. Each text is scored
on its first 16 × 512 tokens: `test` is WikiText-2's test.txt, and `later` is its second half. The
first level's time includes what all levels share. llama.cpp's three programs must be on PATH, and
for --autoround so must `auto-round`, from Intel's package of that name.
"""

import argparse
import shlex
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench_imatrix import CHUNK, Bench, run

from cogexp.core import console
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.files import write_json
from cogexp.core.libraries import quieten

TEXTS = ("test", "later", "shakespeare")


def texts_for(bench: Bench, data: Path) -> dict[str, Path]:
    whole, later = bench.test.read_text(encoding="utf-8"), bench.folder / "later.txt"
    later.write_text(whole[len(whole) // 2 :], encoding="utf-8")
    return dict(zip(TEXTS, (bench.test, later, data / "shakespeare.txt"), strict=True))


def autoround(bench: Bench, level: str, options: str) -> Path:
    """Intel's tuned rounding, on the same chunks."""
    ids = bench.tokenizer.encode(bench.calibration.read_text(encoding="utf-8"))
    # It drops a text that is short of a chunk, and its tokenizer may count a little differently.
    chunks = [ids[index * CHUNK :][: CHUNK + 8] for index in range(bench.chunks)]
    with tempfile.TemporaryDirectory(dir=bench.folder) as name:
        data = Path(name) / "chunks.json"
        write_json(data, [bench.tokenizer.decode(chunk) for chunk in chunks])
        run(
            *("auto-round", "--model", bench.source.folder, "--format", f"gguf:{level.lower()}"),
            *("--dataset", data, "--nsamples", bench.chunks, "--seqlen", CHUNK),
            *("--output_dir", name, *shlex.split(options)),
        )
        return next(Path(name).rglob("*.gguf")).replace(bench.folder / f"autoround-{level}.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path, help="the folder with wikitext-2/ and shakespeare.txt")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--levels", nargs="+", default=["Q4_0", "Q4_K_M", "Q2_K"])
    add("--texts", nargs="+", choices=TEXTS, default=["test"])
    add("--chunks", type=int, default=64)
    add("--tokens", type=int, default=QuantizingConfig().tuning_tokens)
    add("--trained", action="store_true", help="also try gguf_eval.method=trained")
    add("--training-tokens", type=int, help="for --trained")
    add("--sized", action="store_true", help="also try gguf_eval.target_mb at each level's size")
    add("--autoround", help='also run AutoRound with these options, as in "--iters 40"')
    add("--work", type=Path, default=Path("outputs/bench_imatrix"))
    args = parser.parse_args()
    quieten()
    bench = Bench(args.data / "wikitext-2", args.model, args.work, args.chunks)
    texts = texts_for(bench, args.data)
    cfg = QuantizingConfig(
        method="tuned", tuning_tokens=args.tokens, training_tokens=args.training_tokens
    )
    header = ["file", "text", "KL", "KL llama-quantize", "ratio", "size ratio", "minutes"]
    for level in args.levels:
        theirs, rows = bench.theirs(level), []
        size = theirs.stat().st_size
        sized = replace(cfg, target_mb=size / 1e6)
        makers = {level: partial(bench.ours, level, cfg)}
        if args.trained:
            makers[f"trained {level}"] = partial(bench.ours, level, replace(cfg, method="trained"))
        if args.sized:
            makers[sized.sized_level] = partial(bench.ours, sized.sized_level, sized)
        if args.autoround:
            makers[f"AutoRound {level}"] = partial(autoround, bench, level, args.autoround)
        for name, make in makers.items():
            started = time.perf_counter()
            file = make()
            minutes = (time.perf_counter() - started) / 60
            for text in args.texts:
                kl, their_kl = (bench.divergence(path, texts[text]) for path in (file, theirs))
                figures = (kl, their_kl, kl / their_kl, file.stat().st_size / size)
                rows.append([name, text, *(f"{x:.4f}" for x in figures), f"{minutes:.1f}"])
        print(console.table(header, rows, left=2), flush=True)


if __name__ == "__main__":
    main()
