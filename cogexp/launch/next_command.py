"""The command that a run suggests next."""

import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.shipping import UNQUANTIZED, QuantizingConfig
from cogexp.core.errors import ConfigError
from cogexp.core.results import RunResult
from cogexp.launch.overrides import quoted

# With these the command would ask for other files, train again, or overwrite this run.
_DROPPED = ("gguf_eval.method", "gguf_eval.quant", "fresh", "hydra.run.dir")
_LOGIN_OR_QUERY = re.compile(r"(?<=://).*(?=@)|(?<=\?)[^'\"]+")


def tuning_hint(cfg: QuantizingConfig, result: RunResult, arguments: Sequence[str]) -> str | None:
    """How to tune the run's smallest file, with the training reused."""
    from cogexp.models.compute.grids import GRIDS  # which loads torch

    files = [quant for quant in result.quants if quant.level not in UNQUANTIZED]
    if not files or cfg.methods & {"tuned", "trained"} or cfg.converter:
        return None
    level = min(files, key=lambda quant: quant.bytes).level
    method, advice = "tuned", f"For a better {level} of the same size, tune it"
    if level in GRIDS and GRIDS[level].needs_training:
        method, advice = "trained", f"Rounding alone ruins {level}, so train it on its grid"
    kept = [word for word in arguments if word.partition("=")[0].lstrip("+") not in _DROPPED]
    # Hydra wants all overrides in one stretch.
    at = next((i for i, word in enumerate(kept) if "=" in word and word[0] != "-"), len(kept))
    kept[at + 1 : at + 1] = f"gguf_eval.method={method}", f"gguf_eval.quant={level}"
    python = Path(sys.executable)
    if python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    command = shlex.join([str(python), "-m", "cogexp.train", *map(_as_typed, kept)])
    return console.printable(f"{advice}:\n  {command}")


def _as_typed(word: str) -> str:
    key, _, value = word.partition("=")
    if "://" in value and (hidden := _LOGIN_OR_QUERY.sub("…", value)) != value:
        return f"{key}={hidden}"
    if value[:1] == "'":
        with suppress(ConfigError):  # it needs its quotes
            if quoted(bare := f"{key}={value[1:-1]}") == word:
                return bare
    return word
