"""What a `MODEL` argument names: a GGUF file, or the pick of a run or a sweep."""

from dataclasses import dataclass, field
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.shipping import PickConfig
from cogexp.core.errors import ConfigError
from cogexp.core.runs import agreed
from cogexp.report.comparison import compare
from cogexp.report.summary import runs_in
from cogexp.runtime.llama.header import check_metadata, shard_paths


@dataclass(frozen=True)
class Shipped:
    path: Path
    columns: dict[str, str] = field(default_factory=dict)  # as its run read the data

    def grammar(self) -> str:
        path = self.path.with_suffix(".gbnf")
        if not path.is_file():
            raise ConfigError(f"There is no {path}. A run saves it with gguf_eval.grammar=true.")
        return path.read_text(encoding="utf-8")


def find_model(name: str | Path) -> Shipped:
    path = Path(name).expanduser()
    found = _pick_in(path) if path.is_dir() else Shipped(shard_paths(path)[0])
    check_metadata(found.path)
    return found


def _pick_in(folder: Path) -> Shipped:
    runs = runs_in([folder])
    picks = compare(runs, PickConfig(**agreed(runs, PickConfig))).picks
    if len(picks) > 1:
        raise ConfigError(f"The runs in {folder} were scored on different data. Name one of them.")
    file = picks[0][0].pick if picks else None
    if file is None or file.path is None:
        why = picks[0][1].reason if picks else "No GGUF file has been scored."
        raise ConfigError(f"{folder} has no pick. {why} To use a file all the same, name it.")
    console.say(f"Using the pick, {file.path}.")
    prefix = "data.columns."
    asked = ("instruction", "prompt", "question", "input", "context", "system", "messages")
    named = {
        key.removeprefix(prefix): value
        for key, value in file.run.config.items()
        if key.startswith(prefix)
    }
    return Shipped(
        file.path, {role: str(value or "") for role, value in named.items() if role in asked}
    )
