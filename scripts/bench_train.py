"""Training speed and memory beside TRL's trainers, on the same examples in the same run.

    python scripts/bench_train.py DATA_FOLDER dolly drone lora pretrain dpo --precision fp32

Each contender runs in a process of its own. Only the optimizer steps are timed, compiling
included, and for DPO the reference model's pass on both sides. Run nothing else meanwhile.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from cogexp.core.config.data import DataConfig
from cogexp.core.config.training import ModelConfig, OptimizerConfig, TrainerConfig
from cogexp.core.console import mute, table
from cogexp.core.libraries import quieten
from cogexp.core.store import Store
from cogexp.data.examples import Example
from cogexp.data.prepare import prepare, training_texts
from cogexp.models.build import plan_model
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.lora import add_adapter
from cogexp.models.parts import decoder_layers

BATCH = 16
LR = 1e-4
SMOL = ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct")
SMALL_LLAMA = Path(__file__).parent.parent / "conf" / "model" / "small-llama.yaml"


@dataclass(frozen=True)
class Case:
    file: str
    rows: int
    max_length: int = 1024
    model: ModelConfig = field(default_factory=lambda: SMOL)
    trl_micro_batch: int = 1  # the fastest that was found; --trl tries others
    pairs: bool = False  # each row's rejected answer is that of the row before


DOLLY = Case("dolly/train.jsonl", 48)
CASES = {
    "dolly": DOLLY,
    "drone": Case("chat/openai_drone_tools.jsonl", 16, 2048),
    "banking": Case("banking77/train.csv", 96, trl_micro_batch=16),
    "dpo": replace(DOLLY, rows=32, pairs=True),
    "lora": replace(DOLLY, model=replace(SMOL, lora_rank=16)),
    "pretrain": Case(
        "shakespeare.txt", 320, 256, ModelConfig(**yaml.safe_load(SMALL_LLAMA.read_text())), 4
    ),
    "360m": replace(DOLLY, model=ModelConfig(name="HuggingFaceTB/SmolLM2-360M-Instruct")),
}


def load(case: Case, options: argparse.Namespace, hardware: Hardware) -> tuple[Any, Any, list]:
    store = Store(options.store)
    data = DataConfig(str(options.data / case.file), eval_fraction=0, max_length=case.max_length)
    blueprint = plan_model(case.model, 0, lambda: training_texts(data, store), store)
    examples = prepare(data, blueprint.tokenizer, store).train.examples
    model = blueprint.build(hardware.dtype if case.model.lora_rank else torch.float32)
    if case.model.lora_rank:
        model = add_adapter(model, case.model)
    rows = [examples[index] for index in range(options.rows or case.rows)]
    if case.pairs:
        rows = [
            replace(row, rejected=answered_as(row, rows[at - 1])) for at, row in enumerate(rows)
        ]
    return model, blueprint.tokenizer, rows * options.repeat


def answered_as(row: Example, other: Example) -> Example:
    prompt = row.ids[: row.trained.argmax()]
    ids = np.concatenate([prompt, other.ids[other.trained]])[: DOLLY.max_length]
    return Example(ids, np.arange(len(ids)) >= len(prompt))


def run_cogexp(model: Any, examples: list[Example], hardware: Hardware, folder: Path) -> dict:
    from cogexp.training.checkpoints import Checkpoints
    from cogexp.training.log_probs import with_reference
    from cogexp.training.loop import Loop, Progress, ShuffledBatches
    from cogexp.training.losses import dpo
    from cogexp.training.setup import build_learner, prepare_objective

    cfg = TrainerConfig(global_batch_size=BATCH, save_steps=0)
    is_dpo, start = examples[0].rejected is not None, time.perf_counter()
    if is_dpo:
        examples = list(with_reference(examples, "", lambda: model, cfg, hardware, Store(folder)))
        model.requires_grad_().train()
    referring = (time.perf_counter() - start) * is_dpo
    batches = ShuffledBatches(examples, BATCH, seed=None)
    steps, longest = batches.steps_per_epoch, max(len(example.ids) for example in examples)
    objective = prepare_objective(model, cfg, hardware, examples, longest)
    optimizer = OptimizerConfig(lr=LR, schedule="constant", warmup_steps=0)
    learner = build_learner(objective, cfg, hardware, optimizer, steps)
    learner.loss = dpo(beta=0.1) if is_dpo else learner.loss
    loop = Loop(learner, batches, steps, Checkpoints(folder, 1), [], Progress(seed=0))
    loop.run()
    return {
        "seconds": loop.progress.seconds + referring,
        "losses": loop.progress.series("train/loss"),
        "flop": math.nan if is_dpo else needed_flop(model, examples),
    }


def step_clock() -> tuple[Any, list[float]]:
    """A callback for TRL, and a list whose sum is the time of its steps."""
    from transformers import TrainerCallback

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            times.append(-time.perf_counter())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

    return Clock(), times


def trl_defaults(hardware: Hardware, passes: int, lr: float) -> dict:
    return {
        "gradient_accumulation_steps": passes,
        "activation_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": lr,
        "lr_scheduler_type": "constant",
        "weight_decay": OptimizerConfig().weight_decay,
        "bf16": hardware.precision == "bf16",
        "use_cpu": hardware.device.type == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def run_trl(
    model: Any, tokenizer: Any, examples: list[Example], hardware: Hardware, settings: dict
) -> dict:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    rows: dict[str, list[Any]] = {
        "input_ids": [example.ids.tolist() for example in examples],
        "labels": [np.where(example.trained, example.ids, -100).tolist() for example in examples],
    }
    defaults = trl_defaults(hardware, BATCH // settings["per_device_train_batch_size"], LR)
    defaults |= {"num_train_epochs": 1, "max_length": None, "train_sampling_strategy": "sequential"}
    clock, times = step_clock()
    kind, config = SFTTrainer, SFTConfig
    if examples[0].rejected:

        class Tokenized(DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
                return dataset

        kind, config = Tokenized, DPOConfig  # type: ignore[assignment]
        rows = {"prompt_ids": [x.ids[: x.trained.argmax()].tolist() for x in examples]}
        for at, name in enumerate(["chosen_ids", "rejected_ids"]):
            rows[name] = [x.rows[at].ids[x.trained.argmax() :].tolist() for x in examples]
    trainer = kind(
        model,
        args=config(**defaults | settings),
        train_dataset=Dataset.from_dict(rows),
        processing_class=tokenizer,
        callbacks=[clock],
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"seconds": sum(times), "losses": losses}


def needed_flop(model: Any, examples: list[Example]) -> float:
    """The matrix products that no method could skip: forward, and two for each in backward.

    Shared prefixes count once a step, the head and the last MLP only where there is a label,
    and attention only over the pairs that see each other. A frozen weight needs no gradient.
    """
    from cogexp.models.compute.packing import pack

    def per_token(module: Any) -> int:
        matrices = [weight for weight in module.parameters() if weight.dim() == 2]
        return sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in matrices)

    layers, config = decoder_layers(model), model.config
    last_mlp = per_token(layers[-1].mlp)
    per_pair = 12 * len(layers) * config.num_attention_heads * config.head_dim
    total = 0.0
    for start in range(0, len(examples), BATCH):
        row = pack(examples[start : start + BATCH])
        total += len(row.ids) * (sum(map(per_token, layers)) - last_mlp)
        total += len(set(row.predictors)) * (per_token(model.get_output_embeddings()) + last_mlp)
        total += int((row.positions + 1).sum()) * per_pair
    return total


def peak_flop_per_s(hardware: Hardware) -> float:
    """The best single large product, through either of torch's matrix libraries."""
    from cogexp.models.compute.matmul import project

    best = 0.0
    for size in (1024, 2048, 3072):
        matrix = torch.randn(size, size, device=hardware.device).to(hardware.dtype)
        for multiply in (project, torch.mm) * 5:
            started = time.perf_counter()
            multiply(matrix, matrix)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def contend(options: argparse.Namespace) -> None:
    """The child process: one contender on one case."""
    mute()
    case, hardware = CASES[options.cases[0]], choose_hardware("auto", options.precision)
    model, tokenizer, examples = load(case, options, hardware)
    with tempfile.TemporaryDirectory() as folder:
        if options.contender == "cogexp":
            result = run_cogexp(model, examples, hardware, Path(folder))
        else:
            settings = {"output_dir": folder, "per_device_train_batch_size": case.trl_micro_batch}
            settings |= json.loads(options.contender)
            result = run_trl(model, tokenizer, examples, hardware, settings)
    print("\n" + json.dumps(result | {"examples": len(examples), "gb": hardware.peak_memory_gb()}))


def in_child(command: list[str], contender: str) -> dict:
    child = subprocess.run(
        [sys.executable, *command, "--contender", contender], capture_output=True
    )
    if child.returncode:
        sys.exit(child.stderr.decode())
    return json.loads(child.stdout.splitlines()[-1])


def compare(options: argparse.Namespace) -> None:
    peak = peak_flop_per_s(choose_hardware("auto", options.precision))
    print(f"{options.precision}: matrix products peak at {peak / 1e9:.0f} GFLOP/s", flush=True)
    for name in options.cases:
        command = [__file__, str(options.data), name, f"--store={options.store}"]
        command += [f"--{key}={getattr(options, key)}" for key in ("precision", "rows", "repeat")]
        results = {x: in_child(command, x) for x in ("cogexp", *options.trl)}
        rows = [
            [
                "cogexp" if contender == "cogexp" else f"TRL {contender}",
                f"{result['seconds']:.1f}",
                f"{result['examples'] / result['seconds']:.3f}",
                f"{result['seconds'] / results['cogexp']['seconds']:.2f}",
                f"{result['gb']:.2f}",
                f"{result.get('flop', math.nan) / result['seconds'] / peak:.0%}".replace(
                    "nan%", ""
                ),
                f"{result['losses'][0]:.4f} to {result['losses'][-1]:.4f}",
            ]
            for contender, result in results.items()
        ]
        header = [name, "seconds", "examples/s", "time ratio", "GB", "of peak", "loss"]
        print(f"\n{table(header, rows)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with dolly/, chat/ and shakespeare.txt")
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--rows", type=int, default=0, help="in place of the case's own number")
    parser.add_argument("--repeat", type=int, default=1, help="passes over the rows")
    parser.add_argument(
        "--trl", nargs="*", default=["{}"], help="SFTConfig values as JSON, one for each TRL run"
    )
    parser.add_argument("--store", type=Path, default=Path("outputs/store"))
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    quieten()
    (contend if options.contender else compare)(options)


if __name__ == "__main__":
    main()
