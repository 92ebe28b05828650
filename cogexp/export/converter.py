"""Exporting through the user's own copy of llama.cpp's converter."""

import copy
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cogexp.errors import ConfigError, ExportError
from cogexp.store import content_hash, fingerprint

_SCRIPT = "convert_hf_to_gguf.py"
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


class Converter:
    def __init__(self, named: str) -> None:
        """`named` is the script, or the llama.cpp folder that holds it."""
        path = Path(named).expanduser().absolute()
        self.script = path / _SCRIPT if path.is_dir() else path
        if not self.script.is_file():
            raise ConfigError(
                f"gguf_eval.converter: {self.script} does not exist. "
                f"Name {_SCRIPT} in a copy of llama.cpp's source."
            )

    def key(self) -> str:
        """Changes with the script and with the packages beside it that it imports."""
        root = self.script.parent
        files = [self.script, *root.glob("conversion/*.py"), *root.glob("gguf-py/gguf/*.py")]
        return fingerprint(
            {path.relative_to(root).as_posix(): content_hash(path) for path in files}
        )

    def convert(self, model: Path, config: Any, tokenizer: Any, level: str, target: Path) -> None:
        with _folder_with(tokenizer, model) as folder:
            for pattern in (*_WEIGHTS, "config.json", "generation_config.json"):
                for path in model.glob(pattern):
                    (folder / path.name).symlink_to(path.resolve())
            self._run(folder, config, target, "--outtype", level.lower())

    def convert_tokenizer(self, config: Any, tokenizer: Any, size: int, target: Path) -> None:
        """A file without tensors, which shows whether the converter knows such a model."""
        config = copy.deepcopy(config)
        text_config = config.get_text_config()
        text_config.vocab_size = max(text_config.vocab_size, size)
        if not config.architectures:  # a model that was never saved
            config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)]
        with _folder_with(tokenizer, None) as folder:
            config.save_pretrained(folder)
            self._run(folder, config, target, "--outtype", "f16", "--vocab-only")

    def _run(self, folder: Path, config: Any, target: Path, *options: str) -> None:
        command = [sys.executable, str(self.script), str(folder), *options]
        # llama.cpp reads some families' tokenizer rules from the model's name.
        command += ["--model-name", config.model_type, "--outfile", str(target.absolute())]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode != 0 or not target.exists():
            lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}, no file"]
            raise ExportError(
                f"{self.script} failed: {lines[-1][:300].rstrip('.')}. Try a newer llama.cpp, "
                "or pass gguf_eval=none to train without exporting."
            )


@contextmanager
def _folder_with(tokenizer: Any, model: Path | None) -> Iterator[Path]:
    """A temporary model folder, so that the converter sees the run's tokenizer and template."""
    with TemporaryDirectory(prefix="cogexp-") as name:
        folder = Path(name) / "model"
        tokenizer.save_pretrained(folder)
        # transformers no longer saves SentencePiece's own file, which the converter prefers.
        for source in (model, tokenizer.name_or_path):
            if source and (pieces := Path(source) / "tokenizer.model").is_file():
                shutil.copyfile(pieces, folder / pieces.name)
                break
        yield folder
