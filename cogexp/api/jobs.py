"""`cogexp.run`: the Hydra entry point's job, from Python."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cogexp.api.model import COMPARISON_FILE
from cogexp.api.rows import as_path
from cogexp.core.config.experiment import Config
from cogexp.core.errors import disk_trouble
from cogexp.core.files import read_json
from cogexp.core.libraries import quieten
from cogexp.core.results import RESULT_FILE, SCHEMA, RunResult, read_result
from cogexp.core.store import Store
from cogexp.launch.overrides import in_quotes
from cogexp.launch.start import launch


@dataclass
class Result(RunResult):
    """result.json, by attribute or by key. As a path, it is the run's folder."""

    folder: Path = field(default_factory=Path)

    def __getitem__(self, key: str) -> Any:
        return {"schema": SCHEMA, **asdict(self)}[key]

    def __fspath__(self) -> str:
        return str(self.folder)


def run(*overrides: str, data: Any = None, eval_data: Any = None, test_data: Any = None) -> Result:
    """Run `python -m cogexp.train` with these arguments, here.

    The data may be a path, a list of rows, a DataFrame or a `Dataset`. For a sweep, the result is
    that of the job with the pick (or of the first), and `folder` is that job's.
    """
    quieten()
    stores = [
        word.partition("=")[2].strip("'\"") for word in overrides if word.startswith("store=")
    ]
    given = {
        "path": (data, "data"),
        "eval_path": (eval_data, "eval_data"),
        "test_path": (test_data, "test_data"),
    }
    try:
        with Store(Path([Config.store, *stores][-1]), quiet=True) as store:
            paths = [
                f"data.{key}={in_quotes(as_path(rows, store, name))}"
                for key, (rows, name) in given.items()
                if rows is not None
            ]
            # Hydra wants all overrides in one stretch.
            last = max(
                (at for at, x in enumerate(overrides) if "=" in x and x[0] != "-"), default=-1
            )
            folder = launch([*overrides[: last + 1], *paths, *overrides[last + 1 :]])
    except OSError as error:
        raise disk_trouble(error) or error from error
    if not (folder / RESULT_FILE).exists():
        comparison = read_json(folder / COMPARISON_FILE)
        picked = [pick["file"] for pick in comparison["picks"] if pick["file"]]
        folder = Path([*picked, *comparison["rows"]][0]["folder"])
    return Result(**vars(read_result(folder)), folder=folder)
