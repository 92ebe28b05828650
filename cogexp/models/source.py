"""Finding a model's files: a folder as it is, or a hub id through the download cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cogexp.errors import ModelError, first_line
from cogexp.store import content_hash, fingerprint

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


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
        files = [path for path in folder.iterdir() if path.is_file() and _matters(path, weights)]
        key = fingerprint({path.name: content_hash(path) for path in files})
        return ModelSource(folder.absolute(), key)
    if folder.is_file():
        raise ModelError(
            f"{name} is a file. Name the folder with config.json and the weights, or a hub id."
        )
    folder = _download(name, revision, weights)
    return ModelSource(folder, folder.name)  # the cache names the folder after the commit


def _matters(path: Path, weights: bool) -> bool:
    patterns = [*_SMALL_FILES, "*.safetensors", "*.bin"] if weights else _SMALL_FILES
    return any(path.match(pattern) for pattern in patterns)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        # Subfolders and `consolidated` files hold the same weights in other formats.
        ignored = ["*/*", "consolidated*"]
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                tqdm_class=_DownloadBar,
            )
        )

    try:
        folder = fetch([*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES)
        if weights and not any(folder.glob("*.safetensors")):
            fetch(["pytorch_model*.bin"])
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
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise ModelError(
            f"Model {name} is not a folder, and the Hugging Face Hub did not provide it "
            f"({first_line(error.__cause__ or error)[:80]}). Check the name and the network; "
            "for a private model, run `hf auth login`."
        ) from error
