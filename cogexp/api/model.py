"""What a `MODEL` argument names: a GGUF file, or the pick of a run or a sweep."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import PickConfig
from cogexp.core.errors import CogexpError, ConfigError, first_line
from cogexp.core.files import read_json
from cogexp.core.results import COMPARISON_FILE, RESULT_FILE, read_result
from cogexp.core.runs import UNFINISHED, Run, agreed, load_run, load_runs
from cogexp.data.records.columns import ASKED
from cogexp.runtime.asking import Replying
from cogexp.runtime.llama.header import check_metadata, read_header, shard_paths

_COLUMNS = "data.columns."
_DEFAULT_TOOLS = "set tools = tools or ["  # in a template that `amend_template` gave them to


@dataclass(frozen=True)
class Shipped:
    path: Path
    run: Run | None = None  # the one that made it

    @property
    def columns(self) -> dict[str, str]:
        """Those that were asked in training."""
        return {role: column for role, column in self._all_columns.items() if role in ASKED}

    @property
    def _all_columns(self) -> dict[str, str]:
        """Runs of 0.2.0 have only the ones that were named."""
        if self.run is None:
            return {}
        named = {
            key.removeprefix(_COLUMNS): str(column or "")
            for key, column in self.run.config.items()
            if key.startswith(_COLUMNS)
        }
        return self.run.result.task.columns or DataConfig(columns=named).columns

    def tools(self) -> str | None:
        """The file of `data.tools`, unless the template has them. It always has `data.system`."""
        if self.run is None or not (named := self.run.config.get("data.tools")):
            return None
        if _DEFAULT_TOOLS in str(read_header(self.path).metadata.get("tokenizer.chat_template")):
            return None
        saved, path = self.run.folder / ".hydra" / "hydra.yaml", Path(named).expanduser()
        started_in = saved.is_file() and OmegaConf.select(
            OmegaConf.load(saved), "hydra.runtime.cwd"
        )
        for place in (Path(started_in or "", path), path):
            if place.is_file():
                return str(place)
        raise ConfigError(
            f"{self.path} was trained with the tools in {named}, which is gone. "
            "Pass data.tools=FILE, or in a chat --tools FILE."
        )

    def as_trained(self, cfg: DataConfig, with_answers: bool = False) -> DataConfig:
        """With the columns and tools of its training, where `cfg` names none."""
        columns = self._all_columns if with_answers else self.columns
        return replace(cfg, columns=cfg.columns or columns, tools=cfg.tools or self.tools())

    @property
    def reply_tokens(self) -> int:
        """Room for the longest answer that it was scored on: a token has a byte or more."""
        answers = (line.expected or "" for line in (self.run.examples if self.run else ()))
        return max([Replying.max_tokens, *(len(answer.encode()) for answer in answers)])

    def grammar(self) -> str:
        path = self.path.with_suffix(".gbnf")
        if not path.is_file():
            raise ConfigError(f"There is no {path}. A run saves it with gguf_eval.grammar=true.")
        return path.read_text(encoding="utf-8")


def find_model(name: str | Path) -> Shipped:
    path = Path(name).expanduser()
    if path.is_dir():
        path = pick_in(path)
        console.say(f"Using the pick, {path}.")
    path = shard_paths(path)[0]
    check_metadata(path)
    return Shipped(path, load_run(folder) if (folder := run_of(path)) else None)


def run_of(file: Path) -> Path | None:
    """The run folder that a GGUF file lies in."""
    folder = file.resolve().parent
    is_a_runs = folder.name == "gguf" and (folder.parent / RESULT_FILE).is_file()
    return folder.parent if is_a_runs else None


def is_a_run(folder: Path) -> bool:
    """Or a sweep."""
    return any((folder / name).is_file() for name in (RESULT_FILE, COMPARISON_FILE))


def pick_in(folder: Path) -> Path:
    if (folder / RESULT_FILE).is_file():
        result = read_result(folder)
        if result.pick:
            return folder / result.pick.path
        if "pick" in read_json(folder / RESULT_FILE):  # 0.1.0 stored none
            ended = result.error and f'Its training ended with "{result.error}"'
            raise _no_pick(folder, ended or "Its report says why.")
    try:
        picks = _stored_picks(folder) or _picks_so_far(folder)
    except (ValueError, KeyError, TypeError) as error:
        raise CogexpError(f"{folder / COMPARISON_FILE} is damaged: {first_line(error)}") from error
    if len(picks) > 1:
        raise ConfigError(f"The runs in {folder} were scored on different data. Name one of them.")
    if not (file := picks and picks[0]["file"]):
        raise _no_pick(folder, picks[0]["reason"] if picks else "No GGUF file has been scored.")
    if not file["path"]:
        raise _no_pick(folder, f"Its best file was not kept in {file['folder']}.")
    # The sweep may have been moved or copied since it stored its paths.
    parts = Path(file["path"]).parts
    within = (folder.joinpath(*parts[at:]) for at in range(1, len(parts) - 1))
    return next((path for path in within if path.is_file()), Path(file["path"]))


def _stored_picks(folder: Path) -> list[dict[str, Any]]:
    """None from a comparison that was made while jobs were still running."""
    if not (folder / COMPARISON_FILE).is_file():
        return []
    stored = read_json(folder / COMPARISON_FILE)
    return [] if any(row["kind"] == UNFINISHED for row in stored["rows"]) else list(stored["picks"])


def _picks_so_far(folder: Path) -> list[dict[str, Any]]:
    from cogexp.flows.comparing import compare
    from cogexp.report.comparison import as_json

    runs = load_runs([folder])
    return list(as_json(compare(runs, PickConfig(**agreed(runs, PickConfig))))["picks"])


def _no_pick(folder: Path, why: str) -> ConfigError:
    return ConfigError(f"{folder} has no pick. {why} To use a file all the same, name it.")
