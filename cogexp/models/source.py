"""Finding a model's files: a folder, a run's model, a hub id, or an adapter and its base."""

from dataclasses import dataclass
from pathlib import Path

from cogexp.errors import ModelError, first_line
from cogexp.files import read_json
from cogexp.models.download import ADAPTER_CONFIG, WEIGHTS, download
from cogexp.results import RESULT_FILE
from cogexp.store import content_hash, fingerprint

_SMALL_FILES = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"),
    "additional_chat_templates/*.jinja",
)
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_DEEPEST_ADAPTER = 4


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
        for pattern in (*_SMALL_FILES, *(["*.safetensors", "*.bin"] if weights else []))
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
