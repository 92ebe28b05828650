"""Finding a model's files: a folder, a run's model, or a hub id to download.

Some mirrors serve files but no listing of them, so none is asked for.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cogexp.core.errors import ModelError, disk_trouble, first_line, hub_reason
from cogexp.core.files import read_json
from cogexp.core.results import RESULT_FILE
from cogexp.core.store import content_hash, fingerprint

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = (
    *("config.json", ADAPTER_CONFIG, "tokenizer_config.json", "generation_config.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    "README.md",  # it states the licence
)
# The first of each that exists is taken.
WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_WEIGHTS_FOR = {
    "config.json": WEIGHTS,
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
}
_SECONDS_TO_ANSWER = 10

_SMALL_PATTERNS = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"),
    "additional_chat_templates/*.jinja",
)
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_DEEPEST_ADAPTER = 4


@cache  # a sweep's jobs ask once
def download(name: str, revision: str | None, weights: bool) -> Path:
    """The model's folder in the download cache."""
    from huggingface_hub import errors

    try:
        if not _answers(name, revision):
            # The client would wait and retry for each file that the model does not have.
            with suppress(errors.LocalEntryNotFoundError):
                return _Repository(name, revision, cache_only=True).fetch_all(weights)
        return _Repository(name, revision, cache_only=False).fetch_all(weights)
    except errors.HFValidationError as error:
        raise ModelError(f"Model {name}: no such folder. Check the path.") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"Model {name} is gated ({hub_reason(error)}). Accept its terms at "
            f"https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"Model {name} has no revision {revision}.") from error
    except Exception as error:  # the client's own, and the HTTP library's
        if disk_trouble(error):
            raise
        raise ModelError(
            f"Model {name} is not a folder, and the Hugging Face Hub did not provide it "
            f"({hub_reason(error)}). Check the name and the network; for a private model, "
            "run `hf auth login`."
        ) from error


def _answers(name: str, revision: str | None) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, "config.json", revision=revision)
    try:
        get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER)
    except Exception as error:  # if the cache cannot serve, the download meets and reports it
        return _means_absent(error)  # a tokenizer has no config.json
    return True


@dataclass
class _Repository:
    name: str
    revision: str | None
    cache_only: bool
    folder: Path | None = None  # of the commit that the first file came from
    refusals: list[Exception] = field(default_factory=list)

    def fetch_all(self, weights: bool) -> Path:
        present = [file for file in _SMALL_FILES if self._fetch(file)]
        if self.folder is None:
            raise self.refusals[0]
        for config in _WEIGHTS_FOR.keys() & present if weights else ():
            found = next(filter(self._fetch, _WEIGHTS_FOR[config]), "")
            index = read_json(self.folder / found)["weight_map"] if found.endswith(".json") else {}
            is_whole = bool(found) and all(map(self._fetch, sorted(set(index.values()))))
            if self.cache_only and not is_whole:
                raise self.refusals[0]
            if found and not is_whole:
                raise FileNotFoundError(f"a shard that {found} lists is missing")
        return self.folder

    def _fetch(self, file: str, retries: int = 3) -> bool:
        """Whether the repository has the file. The client retries what may pass, such as a 429."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if self.folder is not None and not self.cache_only:
            known = try_to_load_from_cache(self.name, file, revision=self.folder.name)
            if known is not None:
                return isinstance(known, str)
        try:
            path = hf_hub_download(
                self.name,
                file,
                revision=self.revision,
                local_files_only=self.cache_only,
                tqdm_class=_DownloadBar,
            )
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if retries and _status(error) >= 500:  # but not this, once it asks for the content
                time.sleep(1)
                return self._fetch(file, retries - 1)
            if not (self.cache_only or _means_absent(error.__cause__) or _means_absent(error)):
                raise
            self.refusals.append(error)
            return False
        self.folder = self.folder or Path(path).parents[file.count("/")]
        return True


def _means_absent(error: BaseException | None) -> bool:
    """A mirror may say no more than 403 or 404, where the Hub itself names the cause."""
    from huggingface_hub import errors

    named = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    return _status(error) in (403, 404) and not isinstance(error, named)


def _status(error: BaseException | None) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


class _DownloadBar(tqdm):
    """Shown only for a download that takes time."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(delay=2, leave=False, disable=None)
        super().__init__(*args, **options)


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    key: str  # changes whenever the files do
    base: "ModelSource | None" = None  # where `folder` holds an adapter: what it is added to

    @property
    def tokenizer_folder(self) -> Path:
        has_own = any((self.folder / name).exists() for name in _TOKENIZERS)
        return self.folder if has_own or self.base is None else self.base.tokenizer_folder


def locate(
    name: str, revision: str | None = None, weights: bool = True, depth: int = 0
) -> ModelSource:
    """The folder of a model. With `weights=False`, only its config and tokenizer are fetched."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise ModelError(
            f"{name} is a file. Name the folder with config.json and the weights, or a hub id."
        )
    local = folder.is_dir()
    folder = _model_in(folder).absolute() if local else download(name, revision, weights)
    # Not the commit, which an edit to the README changes too. A link's target is named by content.
    digests = {
        path.name: path.readlink().name if path.is_symlink() and not local else content_hash(path)
        for pattern in (*_SMALL_PATTERNS, *(["*.safetensors", "*.bin"] if weights else []))
        for path in folder.glob(pattern)
        if path.is_file()
    }
    own = ModelSource(folder, fingerprint(digests))
    if not (folder / ADAPTER_CONFIG).exists():
        return own
    whole = (folder / "config.json").exists() and any((folder / x).exists() for x in WEIGHTS)
    base = own if whole else _base_of(name, folder, weights, depth)
    return ModelSource(folder, fingerprint([own.key, base.key]), base)


def _model_in(folder: Path) -> Path:
    """A run folder stands for its model."""
    if any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG, *_TOKENIZERS)):
        return folder
    if (folder / "model").is_dir():
        return folder / "model"
    if models := sorted(folder.glob("*/model")):
        raise ModelError(f"{folder} holds several runs. Name one, such as {models[0].parent}.")
    if (folder / RESULT_FILE).exists():
        raise ModelError(f"The run in {folder} saved no model. Its {RESULT_FILE} says why.")
    return folder


def _base_of(name: str, folder: Path, weights: bool, depth: int) -> ModelSource:
    remedy = f"Set base_model_name_or_path in {folder / ADAPTER_CONFIG} to its base model"
    try:
        config = read_json(folder / ADAPTER_CONFIG)
        base, revision = config["base_model_name_or_path"], config.get("revision")
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{name} is a damaged adapter ({first_line(error)}). {remedy}.") from error
    if not base or depth >= _DEEPEST_ADAPTER:
        raise ModelError(f"{name} is an adapter that names no base model. {remedy}.")
    try:
        return locate(str(base), revision, weights, depth + 1)
    except ModelError as error:
        raise ModelError(
            f"{name} is an adapter whose base is missing. {error} {remedy}."
        ) from error
