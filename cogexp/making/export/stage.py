"""The export stage: a saved model becomes a verified GGUF file."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cogexp.core import console
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import ExportError, NeedsConverter
from cogexp.core.store import Store
from cogexp.making.export.converter import Converter
from cogexp.making.export.modelfile import write_modelfile
from cogexp.making.export.splitting import PREPEND_SCHEME, find_splitting, probe_chats, real_ids
from cogexp.making.export.verify import TOLERANCE, verify_logits, verify_tokenizer, verify_training
from cogexp.making.export.vocabulary import Splitting, Vocabulary, read_vocabulary
from cogexp.making.export.writer import start_file, write_gguf
from cogexp.models.loading import read_config
from cogexp.models.parts import Witness
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.chat.keys import tokenizer_key
from cogexp.runtime.chat.probe import end_of_turn
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.jobs import llama_version

__all__ = ["check_exportable", "export", "write_modelfile"]

VERSION = 4

# A run meets one tokenizer three times: before training, trained and untrained.
_splittings: dict[str, Splitting] = {}


def check_exportable(model_config: Any, tokenizer: Any, cfg: QuantizingConfig) -> bool:
    """Refuse now what `export` would refuse after training, whatever the weights become.

    False where the converter is needed: only exporting the untrained model then tells.
    """
    if model_config is None:
        raise ExportError(
            "Only transformers models can be exported to GGUF, and this one is a module of your "
            "own. Pass gguf_eval=none to train it without exporting."
        )
    size = max(tokenizer.get_vocab().values()) + 1  # training makes room for added tokens
    if cfg.converter or not (vocabulary := _vocabulary(tokenizer, model_config, size)):
        return False
    with TemporaryDirectory(prefix="cogexp-") as folder:
        path = Path(folder) / "vocabulary.gguf"
        is_described = _is_described(model_config)
        vocabulary.write_alone(path)
        _warn_once(verify_tokenizer(path, tokenizer, size))
    return is_described


def export(
    model: Path,
    model_key: str,
    cfg: QuantizingConfig,
    store: Store,
    tokenizer: Any = None,
    label: str = "",
    witness: Path | None = None,
) -> GgufFile:
    """The model in the folder `model` as a reference file, with `tokenizer` in place of its own.

    `witness` holds what the model predicted when its training ended.
    """
    if tokenizer is None:
        tokenizer = load_tokenizer(model)
    level = cfg.reference
    label = label or f"the {level} file"
    converter = Converter(cfg.converter) if cfg.converter else None

    def make(folder: Path) -> None:
        path = folder / f"{level}.gguf"
        config = read_config(model)
        size = config.get_text_config().vocab_size
        _check_size(model, tokenizer, size)
        vocabulary = None if converter else _vocabulary(tokenizer, config.get_text_config(), size)
        if vocabulary and _is_described(config):
            write_gguf(model, config, vocabulary, level, path)
        else:
            (converter or Converter(None)).convert(
                model, config, tokenizer, vocabulary, level, path
            )
        _warn_once(verify_tokenizer(path, tokenizer, size))
        error = verify_logits(path, model, tokenizer, level)
        if witness:
            verify_training(path, model, Witness.load(witness), level)
        console.say(
            f"Exported {label} ({console.size(path.stat().st_size)}). Verified in llama.cpp: "
            f"tokens match, logit error {error:.2%} (limit {TOLERANCE[level]:.0%})."
        )

    inputs = {
        "version": VERSION,
        "model": model_key,
        "tokenizer": tokenizer_key(tokenizer),
        "level": level,
        "converter": converter and converter.key(),
        "llama.cpp": llama_version(),
    }
    entry = store.get("export", inputs, make, label)
    return GgufFile(entry.path / f"{level}.gguf", entry.key, level)


def _is_described(config: Any) -> bool:
    try:
        start_file(config)
    except NeedsConverter:
        return False
    return True


def _vocabulary(tokenizer: Any, config: Any, size: int) -> Vocabulary | None:
    """None for a kind of tokenizer that only the converter writes."""
    try:
        vocabulary = read_vocabulary(tokenizer, config, size)
    except NeedsConverter:
        return None
    if vocabulary.splitting:
        return vocabulary
    key = tokenizer_key(tokenizer)
    if key not in _splittings:
        _splittings[key] = find_splitting(tokenizer, vocabulary)
    if PREPEND_SCHEME in _splittings[key]:
        _warn_once("only recent builds of llama.cpp can load a file with this tokenizer.")
    return replace(vocabulary, splitting=_splittings[key])


def _check_size(model: Path, tokenizer: Any, size: int) -> None:
    """Spare added tokens may lack an embedding, as Gemma 3's image token does. Others may not."""
    prompts = [chat.prompt for chat in probe_chats(tokenizer)]
    needed = [id for ids in real_ids(tokenizer, ["", *prompts]) for id in ids]
    needed += [tokenizer.vocab_size - 1, tokenizer.eos_token_id or 0, end_of_turn(tokenizer) or 0]
    if max(needed) >= size:
        raise ExportError(
            f"{model}: the tokenizer uses the id {max(needed)}, but the model has embeddings for "
            f"{size} tokens. Call resize_token_embeddings() and save the model again."
        )


@cache
def _warn_once(caveat: str | None) -> None:
    if caveat:
        console.warn(caveat)
