"""Exporting through llama.cpp's converter: the pinned one, or the user's own copy."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cogexp.errors import ConfigError, ExportError, Unsupported
from cogexp.export.llama_source import fetch_converter
from cogexp.export.vocabulary import Vocabulary
from cogexp.store import content_hash, fingerprint

_SCRIPT = "convert_hf_to_gguf.py"
_MAIN = Path(__file__).with_name("converter_main.py")
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


class Converter:
    def __init__(self, named: str | None) -> None:
        """`named` is the script, or the llama.cpp folder that holds it. None: the pinned one."""
        self.is_pinned = not named
        path = Path(named).expanduser().absolute() if named else fetch_converter()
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

    def convert(
        self,
        model: Path,
        config: Any,
        tokenizer: Any,
        vocabulary: Vocabulary | None,
        level: str,
        target: Path,
    ) -> None:
        """A `vocabulary` replaces what the pinned converter would make of the tokenizer."""
        with _folder_with(tokenizer, model) as folder:
            for pattern in (*_WEIGHTS, "config.json", "generation_config.json"):
                for path in model.glob(pattern):
                    (folder / path.name).symlink_to(path.resolve())
            own = folder.with_name("vocabulary.gguf")
            if vocabulary:
                vocabulary.write_alone(own)
            # llama.cpp reads some families' tokenizer rules from the model's name.
            options = [folder, "--outtype", level.lower(), "--model-name", config.model_type]
            self._run(self.script, own if vocabulary else "", options, target)

    def convert_adapter(self, adapter: Path, base: Path, target: Path) -> None:
        options = [adapter, "--base", base, "--outtype", "f32"]
        self._run(self.script.with_name("convert_lora_to_gguf.py"), "", options, target)

    def _run(self, script: Path, vocabulary: Path | str, options: list[Any], target: Path) -> None:
        start = ["-P", _MAIN, script, vocabulary] if self.is_pinned else [script]
        command = [sys.executable, *start, *options, "--outfile", target.absolute()]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode != 0 or not target.exists():
            lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}, no file"]
            reason = re.sub(r"^ERROR:[\w-]+:", "", lines[-1])[:300].rstrip(".")
            if self.is_pinned:
                raise Unsupported(f"llama.cpp's converter says: {reason}")
            raise ExportError(
                f"{script} failed: {reason}. Try a newer llama.cpp, "
                "or pass gguf_eval=none to train without exporting."
            )


@contextmanager
def _folder_with(tokenizer: Any, model: Path) -> Iterator[Path]:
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
