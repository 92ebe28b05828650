"""Finding a model's files: a folder as it is, or a hub id through the download cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cogexp.errors import ModelError, disk_trouble, first_line
from cogexp.store import content_hash, fingerprint

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_TEMPLATES = "additional_chat_templates/*.jinja"
_SECONDS_TO_ANSWER = 10


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    key: str  # changes whenever the files do


class _DownloadBar(tqdm):
    """Of the Hub client's three bars, only the one for bytes written, and only if it takes time."""

    def __init__(self, *args: Any, **options: Any) -> None:
        hidden = not str(options.get("desc")).startswith("Reconstruct")
        ours: dict[str, Any] = {
            "desc": "Downloading the model",
            "delay": 2,
            "leave": False,
            "disable": hidden or None,
        }
        super().__init__(*args, **options | ours)

    def refresh(self, *args: Any, **options: Any) -> None:
        if self.n:
            super().refresh(*args, **options)


def locate(name: str, revision: str | None = None, weights: bool = True) -> ModelSource:
    """The folder of a model. With `weights=False`, only its config and tokenizer are fetched."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        key = fingerprint({path.name: content_hash(path) for path in _files(folder, weights)})
        return ModelSource(folder.absolute(), key)
    if folder.is_file():
        raise ModelError(
            f"{name} is a file. Name the folder with config.json and the weights, or a hub id."
        )
    folder = _download(name, revision, weights)
    # Not the commit, which an edit to the README changes too. A link's target is named by content.
    digests = {
        path.name: path.readlink().name if path.is_symlink() else content_hash(path)
        for path in _files(folder, weights)
    }
    return ModelSource(folder, fingerprint(digests))


def _files(folder: Path, weights: bool) -> list[Path]:
    patterns = [*_SMALL_FILES, _TEMPLATES, *(["*.safetensors", "*.bin"] if weights else [])]
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _silence(name: str, revision: str | None) -> Exception | None:
    """Why the Hub gives no answer, if it gives none. A download would wait for one for ever."""
    from huggingface_hub import errors, model_info

    try:
        model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
    except (errors.HfHubHTTPError, errors.HFValidationError):
        return None  # the download then gives the same refusal, unless the cache can serve
    except Exception as error:  # the HTTP library's errors, which the client passes on
        return error
    return None


@cache  # a sweep's jobs ask once
def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    silence = _silence(name, revision)

    # Other subfolders and `consolidated` files hold the same weights in other formats.
    def fetch(patterns: list[str], ignored: Sequence[str] = ("*/*", "consolidated*")) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=list(ignored),
                local_files_only=silence is not None,
                tqdm_class=_DownloadBar,
            )
        )

    try:
        folder = fetch([*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES)
        if weights and not any(folder.glob("*.safetensors")):
            fetch(["pytorch_model*.bin"])
        fetch([_TEMPLATES], ignored=[])
        return folder
    except errors.HFValidationError as error:
        raise ModelError(f"Model {name}: no such folder. Check the path.") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"Model {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"Model {name} has no revision {revision}.") from error
    except Exception as error:  # the client's own, and the HTTP library's
        if disk_trouble(error):
            raise
        raise ModelError(
            f"Model {name} is not a folder, and the Hugging Face Hub did not provide it "
            f"({first_line(silence or error.__cause__ or error)[:80]}). Check the name and the "
            "network; for a private model, run `hf auth login`."
        ) from error
