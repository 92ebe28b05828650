"""A model that comes as an adapter: the stage that merges it into its base."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cogexp.core import console
from cogexp.core.errors import ModelError, first_line
from cogexp.core.store import Store
from cogexp.models.lora import merge_adapter
from cogexp.models.save import save_model
from cogexp.models.source import ModelSource
from cogexp.models.tokenizer import load_tokenizer

VERSION = 1


def with_adapter_merged(source: ModelSource, store: Store) -> ModelSource:
    if source.base is None:
        return source
    base = with_adapter_merged(source.base, store)

    def make(folder: Path) -> None:
        from peft.utils import load_peft_weights

        console.say(f"Merging the adapter in {source.folder} into its base, {base.folder}.")
        model = _load_alone(base.folder)
        rows = model.get_input_embeddings().num_embeddings
        if not any(source.folder.glob("adapter_model.*")):  # peft would ask the Hub for them
            raise ModelError(f"{source.folder} lacks adapter_model.safetensors. Save it again.")
        for name, weight in load_peft_weights(str(source.folder), device="cpu").items():
            if "embed" in name and "lora" not in name and len(weight) > rows:  # tokens were added
                model.resize_token_embeddings(len(weight))
        tokenizer = load_tokenizer(source.tokenizer_folder)
        with TemporaryDirectory(dir=folder) as scratch:
            merged = merge_adapter(model, source.folder, Path(scratch))
            save_model(merged, tokenizer, folder / "model")

    entry = store.get("merged", {"version": VERSION, "files": source.key}, make, "the merged model")
    return ModelSource(entry.path / "model", entry.key)


def _load_alone(folder: Path) -> Any:
    """transformers would add an adapter that lies beside the weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with TemporaryDirectory(prefix="cogexp-") as bare:
        for path in folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(bare, path.name).symlink_to(path)
        try:
            config = AutoConfig.from_pretrained(bare, dtype=None)  # the weights know their own
            return AutoModelForCausalLM.from_pretrained(bare, config=config, dtype="auto")
        except (OSError, ValueError, RuntimeError) as error:
            raise ModelError(
                f"{folder}, the base of an adapter, does not load: {first_line(error)}"
            ) from error
