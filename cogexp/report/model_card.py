"""The README of a model on the Hub. It holds figures, and never examples or local paths."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cogexp.report.columns import fallback_note, measured, with_untrained
from cogexp.report.rows import level_name
from cogexp.report.runs import Run
from cogexp.report.settings import show
from cogexp.results import RunResult

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
_TRAINING_KEYS = ("optimizer.lr", "trainer.global_batch_size", "model.lora_rank", "seed")


def model_card(repo_id: str, files: Sequence[str], run: Run | None = None) -> str:
    """`files` are the names in the repository. Without a run, the card has no figures."""
    from huggingface_hub import ModelCardData

    base = _base_model(run.config) if run else None
    has_gguf = any(name.endswith(".gguf") for name in files)
    metadata = ModelCardData(
        base_model=base,
        library_name="transformers" if "config.json" in files else None,
        pipeline_tag="text-generation",
        tags=["cogexp", *["gguf"] * has_gguf],
    )
    origin = f"Fine-tuned from [{base}](https://huggingface.co/{base})" if base else "Trained"
    parts = [f"---\n{metadata.to_yaml()}\n---", f"# {repo_id.rpartition('/')[2]}"]
    parts.append(f"{origin} with cogexp.")
    if run is not None:
        parts += [*_scores(run.result), *_training(run)]
    parts += _usage(repo_id, files, run)
    return "\n\n".join(parts) + "\n"


def _base_model(config: dict[str, Any]) -> str | None:
    name = str(config.get("model.name") or "")
    return name if _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def _scores(result: RunResult) -> list[str]:
    if not result.quants:
        return []
    scores = with_untrained(result)
    columns = measured(scores, without=["tokens_per_s"])  # that describes our machine
    rows = [[level_name(quant), *(column.cell(quant) for column in columns)] for quant in scores]
    count = result.quants[0].examples
    note = (
        f"Each file was scored in llama.cpp on {f'{count:,} ' if count else ''}held-out examples."
    )
    return [
        "## Files",
        _table(["level", *(column.title for column in columns)], rows),
        " ".join(filter(None, [note, fallback_note(result.quants)])),
        "\n".join(f"- **{column.title}**: {column.meaning}" for column in columns[1:]),
    ]


def _training(run: Run) -> list[str]:
    train = run.result.train
    if train is None:
        return []
    facts = {"data": Path(show(run.config.get("data.path"))).name}
    facts |= {"steps": f"{train.steps:,}", "tokens": f"{train.tokens:,}"}
    facts |= {key: show(run.config.get(key)) for key in _TRAINING_KEYS}
    if train.eval_loss_before is not None and train.eval_loss is not None:
        facts["held-out loss"] = f"{train.eval_loss_before:.4f} before, {train.eval_loss:.4f} after"
    return ["## Training", _table(["", "value"], [[k, v] for k, v in facts.items() if v])]


def _usage(repo_id: str, files: Sequence[str], run: Run | None) -> list[str]:
    parts = []
    # Files are listed from the reference down, so this is the least quantized one after it.
    names = [Path(quant.path).name for quant in run.result.quants[:2]] if run else []
    if names := [name for name in names if name in files]:
        parts.append(f"```sh\nllama-server --hf-repo {repo_id} --hf-file {names[-1]} --jinja\n```")
    if "config.json" in files:
        parts.append(
            "```python\nfrom transformers import AutoModelForCausalLM\n\n"
            f'model = AutoModelForCausalLM.from_pretrained("{repo_id}")\n```'
        )
    return ["## Use", *parts] if parts else []


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [list(map(_plain, header)), ["---", *["---:"] * (len(header) - 1)]]
    lines += [list(map(_plain, row)) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$])", r"\\\1", text)
