"""Pushing a model, its GGUF files and a model card to the Hugging Face Hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.config.publishing import HubConfig
from cogexp.core.errors import CogexpError, ConfigError, hub_reason
from cogexp.core.files import read_json
from cogexp.core.runs import Run, load_run
from cogexp.core.store import ENTRY_FILE
from cogexp.models.source import ADAPTER_CONFIG
from cogexp.report.model_card import model_card

_WEIGHTS = (".gguf", ".safetensors", ".bin")
# What `save_pretrained` writes. Checkpoints, logs and examples may lie beside it.
_OF_A_MODEL = (*_WEIGHTS, ".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", "README.md")


def check_hub(cfg: HubConfig) -> None:
    """Before training, refuse a push that is bound to fail. An unreachable Hub may come back."""
    if not cfg.push:
        return
    api = _client(cfg)
    try:
        repo_id = _check_access(api, cfg)
        if api.repo_exists(repo_id):
            _check_privacy(api.model_info(repo_id), cfg)
    except CogexpError:
        raise
    except Exception as error:  # the HTTP library's errors, which the client passes on
        console.warn(
            f"The Hub could not check the token, so the push may fail: {hub_reason(error)}."
        )


def push_run(folder: Path, cfg: HubConfig) -> str:
    """Push a run folder's model, adapter and GGUF files in one commit. Returns the address."""
    files = _model_files(folder / "model")
    if (folder / "adapter").is_dir():
        files |= {
            f"adapter/{name}": path for name, path in _model_files(folder / "adapter").items()
        }
    files |= {path.name: path for path in sorted((folder / "gguf").glob("*.gguf"))}
    return _push(files, cfg, load_run(folder), folder)


def push_model(folder: Path, cfg: HubConfig) -> str:
    """Push a folder that `save_pretrained` wrote."""
    return _push(_model_files(folder), cfg, None, folder)


def _model_files(folder: Path) -> dict[str, Path]:
    paths = [
        *folder.glob("*"),
        *folder.glob("adapter/*"),
        *folder.glob("additional_chat_templates/*"),
    ]
    files = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(paths)
        if path.is_file() and not path.name.startswith(".") and path.name != ENTRY_FILE
        if path.name.endswith(_OF_A_MODEL)
    }
    if not any(name.endswith(_WEIGHTS) for name in files):
        raise CogexpError(f"{folder} holds no saved model, so there is nothing to push.")
    return files


def _push(files: Mapping[str, Path], cfg: HubConfig, run: Run | None, folder: Path) -> str:
    from huggingface_hub import CommitOperationAdd

    api = _client(cfg)
    try:
        address = api.create_repo(cfg.repo_id, private=cfg.private, exist_ok=True)
        before = api.model_info(address.repo_id)
        _check_privacy(before, cfg)
        card = model_card(address.repo_id, list(files), run).encode()
        # A run's own figures replace the README that peft or transformers left in the folder.
        content = {**files, "README.md": card} if run else {"README.md": card, **files}
        content |= {x: _without_local_base(files[x]) for x in files if x.endswith(ADAPTER_CONFIG)}
        size = console.size(sum(path.stat().st_size for path in files.values()))
        console.say(f"Pushing {size} to {address.repo_id} on the Hub.")
        api.create_commit(
            address.repo_id,
            [CommitOperationAdd(name, source) for name, source in content.items()],
            commit_message="Upload a model trained with cogexp",
        )
    except CogexpError:
        raise
    except Exception as error:
        raise CogexpError(
            f"The push to {cfg.repo_id} failed ({hub_reason(error)}). The model is safe in "
            f"{folder}. Check the network and that the token may write there, then run it again."
        ) from error
    older = [file.rfilename for file in before.siblings or [] if file.rfilename not in files]
    if stale := [name for name in older if name.endswith(_WEIGHTS)]:
        console.warn(
            f"{address.repo_id} still has {', '.join(stale)} from an earlier push. "
            "Delete what belongs to another model."
        )
    return str(address)


def _without_local_base(path: Path) -> bytes:
    config = read_json(path)
    base = str(config.get("base_model_name_or_path") or "")
    if base and Path(base).expanduser().exists():
        config["base_model_name_or_path"] = Path(base).name
    return json.dumps(config, indent=2).encode()


def _client(cfg: HubConfig) -> Any:
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(cfg.repo_id or "")
    except HFValidationError as error:
        raise ConfigError(
            f"hub.repo_id={cfg.repo_id} is not a name on the Hub. Write it as OWNER/NAME, "
            "in letters, digits, '-', '_' and '.'."
        ) from error
    if get_token() is None:
        raise ConfigError(
            "Pushing to the Hugging Face Hub needs a token. Run `hf auth login`, or set HF_TOKEN."
        )
    return HfApi()


def _check_access(api: Any, cfg: HubConfig) -> str:
    """Returns the repository's full name."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        user = api.whoami(cache=True)
    except HfHubHTTPError as error:
        if error.response.status_code != 401:
            raise
        raise ConfigError(
            "The Hugging Face Hub refused the token. Run `hf auth login`, or correct HF_TOKEN."
        ) from error
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise ConfigError("The Hugging Face token may only read. Log in with one that may write.")
    owner, _, name = str(cfg.repo_id).rpartition("/")
    owners = [user["name"], *(org["name"] for org in user.get("orgs", []))]
    if owner and owner.lower() not in map(str.lower, owners):
        # Only a warning: a fine-grained token can write to an organization that it cannot list.
        console.warn(f"The token lists {', '.join(owners)}, not {owner}, so the push may fail.")
    return f"{owner or user['name']}/{name}"


def _check_privacy(repo: Any, cfg: HubConfig) -> None:
    # Asking for a private repository changes nothing where a public one exists.
    if cfg.private and not repo.private:
        raise ConfigError(
            f"{repo.id} exists and is public, but a private push was asked for. "
            "Choose another name, or set hub.private=false."
        )
