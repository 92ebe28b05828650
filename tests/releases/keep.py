"""Keep what this release offers and stores, for later ones to be tested on.

python -m tests.releases.keep
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.launch.conftest import write_faq
from tests.releases.surface import surface

JOB = (
    *("+experiment=pretrain", "data.path=faq.jsonl", "model.new_tokenizer_size=300"),
    *("model.config.hidden_size=32", "model.config.intermediate_size=32"),
    *("model.config.num_hidden_layers=1", "model.config.num_attention_heads=1"),
    *("model.config.num_key_value_heads=1", "precision=fp32", "logger=none"),
    *("trainer.max_steps=10", "trainer.save_steps=6", "gguf_eval.quant=Q8_0"),
)


def main():
    folder = Path(__file__).parent / version("cogexp")
    folder.mkdir()
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface())))
    write_faq(folder / "faq.jsonl")
    with tempfile.TemporaryDirectory(dir=folder) as store:
        places = "hydra.run.dir=run", f"store={Path(store).name}"
        command = [sys.executable, "-m", "cogexp.train", *JOB, *places]
        subprocess.run(command, cwd=folder, check=True)
    # cogexp reads neither of these back, and they hold the paths of the machine that made them.
    for name in (".hydra/hydra.yaml", "report.html"):
        (folder / "run" / name).unlink()


if __name__ == "__main__":
    main()
