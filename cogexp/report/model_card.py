"""The README of a model on the Hub. It holds figures and settings, and no local paths."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.files import write_text
from cogexp.core.loggers.privacy import HIDDEN, shareable
from cogexp.core.metrics import describe, measured
from cogexp.core.results import CARD_FILE, CARD_MARK, RunResult, is_card
from cogexp.core.runs import Run
from cogexp.report.advice import on_the_fallback
from cogexp.report.columns import fallback_note, with_untrained
from cogexp.select.rows import level_name, show

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
_TRAINING_KEYS = ("optimizer.lr", "trainer.global_batch_size", "model.lora_rank", "seed")


def write_card(run: Run) -> None:
    """Into the run folder, and for its adapter in place of peft's, which has local paths."""
    path = run.folder / CARD_FILE
    if path.exists() and not is_card(path):  # the user's own
        path = run.folder / "MODEL_CARD.md"
    files = [Path(quant.path).name for quant in run.result.quants if quant.path]
    files += [file.name for file in run.folder.glob("model/config.json")]
    write_text(path, model_card(None, files, run))
    if (run.folder / "adapter").is_dir():
        base = _base_model(run)
        front = _front_matter(run, library_name="peft", tags=["cogexp", "lora"])
        words = f"A LoRA adapter for {base or 'a local model'}, trained with cogexp."
        write_text(run.folder / "adapter" / CARD_FILE, f"{front}\n\n{words}\n")


def model_card(repo_id: str | None, files: Sequence[str], run: Run | None = None) -> str:
    """`files` are the names in the repository. Without a run, the card has no figures.

    Without a `repo_id`, it is for the run's own folder.
    """
    base = _base_model(run) if run else None
    front = _front_matter(
        run,
        library_name="transformers" if "config.json" in files else None,
        tags=["cogexp", *["gguf"] * any(name.endswith(".gguf") for name in files)],
    )
    origin = f"Fine-tuned from [{base}](https://huggingface.co/{base})" if base else "Trained"
    data = Path(_settings(run).get("data.path", "one task")).stem if run else ""
    title = repo_id.rpartition("/")[2] if repo_id else f"A model for {_plain(data)}"
    parts = [front, f"# {title}", f"{origin} {CARD_MARK}"]
    if run is not None:
        if licence := run.result.origin.license:
            parts[-1] += f" The base model's licence is {_plain(licence)}."
        if encoder := run.result.origin.encoder:
            parts[-1] += f" Its teacher was tuned from {_plain(encoder)}."
        parts += [*_pick(run.result), *_scores(run.result)]
        # The prompt holds the user's system prompt and tools.
        if repo_id is None or run.config.get("logger.upload_examples") is True:
            parts += _prompt(run)
        parts += _training(run)
    parts += _usage(repo_id, files, run)
    return "\n\n".join(parts) + "\n"


def _front_matter(run: Run | None, **values: Any) -> str:
    from huggingface_hub import ModelCardData

    if run:
        values |= {"base_model": _base_model(run), "license": run.result.origin.license}
    return f"---\n{ModelCardData(pipeline_tag='text-generation', **values).to_yaml()}\n---"


def _base_model(run: Run) -> str | None:
    if run.result.rivals:  # a task model starts from none
        return None
    name = run.result.origin.base or str(run.config.get("model.name") or "")
    return name if _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def _settings(run: Run) -> dict[str, str]:
    return {key: show(value) for key, value in shareable(run.config).items() if value != HIDDEN}


def _pick(result: RunResult) -> list[str]:
    if result.pick is None or result.picked is None:
        return []
    quant = result.pick.quoted(result.picked)
    metric = describe(result.pick.metric, result.quants)
    return [
        f"**Pick: `{Path(quant.path).name}`**, {console.size(quant.bytes)}, with a "
        f"{_plain(metric.title)} of {metric.estimate(quant)} {result.pick.rows}.",
        *filter(None, [on_the_fallback(quant.scores)]),
        *["It was made for this one task, and is good for nothing else."] * bool(quant.shape),
    ]


def _prompt(run: Run) -> list[str]:
    if not (prompt := run.result.origin.prompt):
        return []
    fence = "`" * max([3, *(len(marks) + 1 for marks in re.findall("`+", prompt))])
    note = "The GGUF files hold this as their chat template. Replies were scored at temperature 0."
    return ["## Prompt format", f"{fence}\n{prompt}\n{fence}", note]


def _scores(result: RunResult) -> list[str]:
    if not result.quants:
        return []
    kept = [quant for quant in result.quants if quant.path]
    scores = with_untrained(replace(result, quants=kept))
    # Speed describes the machine, and not the file.
    columns = [column for column in measured(scores) if not column.key.endswith("_per_s")]
    rows = [[level_name(quant), *(column.cell(quant) for column in columns)] for quant in scores]
    count = result.quants[0].rows
    note = f"Each file was scored in llama.cpp on {f'{count:,} ' if count else ''}validation rows."
    return [
        "## Files",
        _table(["level", *(column.column for column in columns)], rows),
        " ".join(filter(None, [note, fallback_note(kept)])),
        "\n".join(f"- **{_plain(column.column)}**: {column.meaning}" for column in columns[1:]),
    ]


def _training(run: Run) -> list[str]:
    train = run.result.train
    if train is None:
        return []
    settings = _settings(run)
    facts = {"data": Path(settings.get("data.path", "")).name}
    facts |= {"steps": f"{train.steps:,}", "tokens": f"{train.tokens:,}"}
    facts |= {
        key: settings.get(key, "") for key in (["seed"] if run.result.rivals else _TRAINING_KEYS)
    }
    if train.eval_loss_before is not None and train.eval_loss is not None:
        facts["held-out loss"] = f"{train.eval_loss_before:.4f} before, {train.eval_loss:.4f} after"
    return ["## Training", _table(["", "value"], [[k, v] for k, v in facts.items() if v])]


def _usage(repo_id: str | None, files: Sequence[str], run: Run | None) -> list[str]:
    parts = []
    names = [Path(run.result.pick.path).name] if run and run.result.pick else []
    if names := [name for name in names if name in files]:
        file = f"--hf-repo {repo_id} --hf-file {names[-1]}" if repo_id else f"-m gguf/{names[-1]}"
        parts.append(f"```sh\nllama-server {file} --jinja --temp 0\n```")
    if "config.json" in files:
        parts.append(
            "```python\nfrom transformers import AutoModelForCausalLM\n\n"
            f"model = AutoModelForCausalLM.from_pretrained({repo_id or 'model'!r})\n```"
        )
    return ["## Use", *parts] if parts else []


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [list(map(_plain, header)), ["---", *["---:"] * (len(header) - 1)]]
    lines += [list(map(_plain, row)) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$])", r"\\\1", text)
