"""Our imatrix files against those of llama-imatrix and llama-quantize, judged by llama-perplexity.

    python scripts/bench_imatrix.py WIKITEXT_FOLDER --model openai-community/gpt2 --levels Q2_K

Both sides calibrate on the first 32 × 512 tokens of valid.txt, and are scored on the first
16 × 512 of test.txt. llama.cpp's three programs must be on PATH.
"""

import argparse
import re
import subprocess
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.files import replacing
from cogexp.core.libraries import quieten
from cogexp.core.store import Store, content_hash
from cogexp.models.source import locate
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.llama.jobs import default_threads

CHUNK, CALIBRATION_CHUNKS, SCORED_CHUNKS = 512, 32, 16


def run(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


class Bench:
    """Each step's output stays in `work`, so a second run makes only what is new."""

    def __init__(
        self, wikitext: Path, name: str, work: Path, chunks: int = CALIBRATION_CHUNKS
    ) -> None:
        from cogexp.making.export.stage import export

        self.store = Store(work)
        self.source = locate(name)
        self.tokenizer = load_tokenizer(self.source.folder)
        self.reference = export(self.source.folder, self.source.key, QuantizingConfig(), self.store)
        self.test = wikitext / "test.txt"
        self.chunks = chunks
        self.folder = work / self.reference.key / f"{content_hash(wikitext)}-{chunks}"
        self.folder.mkdir(parents=True, exist_ok=True)
        ids = self.tokenizer.encode((wikitext / "valid.txt").read_text(encoding="utf-8"))
        self.calibration = self.folder / "calibration.txt"
        text = self.tokenizer.decode(ids[: chunks * CHUNK + 8])
        self.calibration.write_text(text, encoding="utf-8")
        self.options = ("-c", CHUNK, "-b", CHUNK, "-t", default_threads())

    def ours(self, level: str, cfg: QuantizingConfig, text: Path | None = None) -> Path:
        from cogexp.data.prepare import prepare_file
        from cogexp.making.quantize.stage import quantize

        data = DataConfig(max_length=CHUNK)
        _, split = prepare_file(str(text or self.calibration), data, self.tokenizer, self.store)
        return quantize(self.reference, self.source.folder, level, cfg, split, self.store).path

    def their_matrix(self) -> Path:
        path = self.folder / "imatrix.gguf"
        if not path.exists():
            command = ("llama-imatrix", "-m", self.reference.path, "-f", self.calibration)
            with replacing(path) as part:
                run(*command, *self.options, "--chunks", self.chunks, "--no-ppl", "-o", part)
        return path

    def theirs(self, level: str) -> Path:
        path = self.folder / f"{level}.gguf"
        if not path.exists():
            command = ("llama-quantize", "--imatrix", self.their_matrix(), self.reference.path)
            with replacing(path) as part:
                run(*command, part, level, default_threads())
        return path

    def reference_logits(self, text: Path) -> Path:
        path = self.folder / f"{content_hash(text)}.logits"
        if not path.exists():
            command = ("llama-perplexity", "-m", self.reference.path, "-f", text)
            with replacing(path) as part:
                run(
                    *command, *self.options, "--chunks", SCORED_CHUNKS, "--kl-divergence-base", part
                )
        return path

    def divergence(self, file: Path, text: Path) -> float:
        log = self.folder / f"{content_hash(file)}-{content_hash(text)}.log"
        if not log.exists():
            base = ("--kl-divergence-base", self.reference_logits(text), "--kl-divergence")
            log.write_text(run("llama-perplexity", "-m", file, *self.options, *base))
        return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", log.read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wikitext", type=Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--levels", nargs="+", default=["Q4_0", "Q4_K_M"])
    parser.add_argument("--work", type=Path, default=Path("outputs/bench_imatrix"))
    args = parser.parse_args()
    quieten()
    bench = Bench(args.wikitext, args.model, args.work)
    cfg = QuantizingConfig(method="imatrix", calibration_tokens=CALIBRATION_CHUNKS * CHUNK)
    rows = []
    for level in args.levels:
        files = bench.ours(level, cfg), bench.theirs(level)
        ours, theirs = (bench.divergence(file, bench.test) for file in files)
        sizes = [console.size(file.stat().st_size) for file in files]
        rows.append([level, f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.3f}", *sizes])
    print(console.table(["level", "KL ours", "KL theirs", "ratio", "ours", "theirs"], rows))


if __name__ == "__main__":
    main()
