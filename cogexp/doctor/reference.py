"""What a file is compared with, a better GGUF or the original model."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from cogexp.core import console
from cogexp.core.errors import ConfigError, ExportError, ModelError
from cogexp.doctor.findings import Finding
from cogexp.doctor.structure import read_structure
from cogexp.models.source import ModelSource, locate
from cogexp.runtime.llama.header import Header


class Reference:
    """An original model is exported when it is first needed, to a folder that goes on exit."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self._source: ModelSource | None = None
        self._folder: TemporaryDirectory[str] | None = None
        path = Path(name).expanduser()
        if path.is_file() or (path.suffix == ".gguf" and not path.is_dir()):
            self.shards = _read(path)
            return
        try:
            self._source = locate(self.name)
        except ModelError as error:
            raise ConfigError(f"The reference cannot be found. {error}") from error
        if not (self._source.base or (self._source.folder / "config.json").exists()):
            raise ConfigError(f"The reference {name} has no config.json. Name a model or a GGUF.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.cleanup()

    @cached_property
    def tokenizer(self) -> Any:
        from cogexp.models.tokenizer import load_tokenizer

        assert self._source is not None
        try:
            return load_tokenizer(self._source.tokenizer_folder)
        except ModelError as error:
            raise ConfigError(f"The reference cannot be used. {error}") from error

    @cached_property
    def shards(self) -> list[Header] | None:
        """None for a model that cogexp cannot export: only its tokenizer is compared then."""
        from cogexp.core.config.shipping import QuantizingConfig
        from cogexp.core.store import Store
        from cogexp.making.export.stage import export
        from cogexp.models.loading import with_adapter_merged

        assert self._source is not None
        self._folder = TemporaryDirectory(prefix="cogexp-")
        store = Store(Path(self._folder.name))
        try:
            source = with_adapter_merged(self._source, store)
            folder, key = source.folder, source.key
            file = export(folder, key, QuantizingConfig(), store, self.tokenizer, "the reference")
        except ModelError as error:
            raise ConfigError(f"The reference cannot be used. {error}") from error
        except ExportError as error:
            reason = str(error).partition(" Pass ")[0]
            console.warn(f"only the reference's tokenizer is compared. {reason}")
            return None
        return _read(file.path)


def _read(path: Path) -> list[Header]:
    shards = read_structure(path)
    if isinstance(shards, Finding):
        raise ConfigError(f"The reference {path} cannot be used. {shards.evidence}")
    return shards
