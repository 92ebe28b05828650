"""GRPO beside TRL's `GRPOTrainer`, on the manual's task, with the same prompts in the same steps.

    python scripts/bench_grpo.py --trl '{}' '{"bf16_weights": true}'
    python scripts/bench_grpo.py --engines

Each contender runs in a process of its own. Whole steps are timed: sampling, rewards, gradients and
the update. `--engines` times the sampling alone, in torch and in llama.cpp. Run nothing else.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from bench_train import SMOL, in_child, step_clock, trl_defaults

from cogexp.core.config.data import DataConfig
from cogexp.core.config.experiment import Config, GgufEvalConfig
from cogexp.core.config.training import ObjectiveConfig, OptimizerConfig, TrainerConfig
from cogexp.core.console import mute, table
from cogexp.core.libraries import quieten
from cogexp.core.store import Store
from cogexp.flows.bench import read_inputs
from cogexp.making.candidate import Maker
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.compute.heap import keep_freed_memory
from cogexp.runtime.asking import Replying, reply_to_all
from cogexp.runtime.llama.jobs import Sampling
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.inputs import Inputs
from cogexp.training.loop import ShuffledBatches
from cogexp.training.sampling import Sampler
from cogexp.training.setup import Plan, prepare_objective, run

sys.path.append(str(Path(__file__).parent.parent / "docs" / "rewards"))
import brief

GROUP, REPLY_TOKENS, LR = 8, 32, 5e-5
TRL_MICRO_BATCH = 8  # the fastest that was found; --trl tries others


def load(options: argparse.Namespace, folder: Path) -> Inputs:
    prompts = brief.prompts(*brief.TRAINING)
    random.Random(0).shuffle(prompts)
    (folder / "prompts.txt").write_text("\n".join(prompts))
    cfg = Config(
        model=SMOL,
        data=DataConfig(str(folder / "prompts.txt"), eval_fraction=0),
        objective=ObjectiveConfig("grpo", reward="brief.score", group_size=GROUP),
        optimizer=OptimizerConfig(lr=LR, schedule="constant", warmup_steps=0),
        trainer=TrainerConfig(options.prompts, max_steps=options.steps, save_steps=0),
        gguf_eval=GgufEvalConfig(max_reply_tokens=REPLY_TOKENS),
        seed=options.seed,
    )
    return read_inputs(cfg, Store(options.store))


def run_cogexp(inputs: Inputs, hardware: Hardware, folder: Path) -> dict:
    cfg, given = inputs.cfg, inputs.training_set(hardware)
    batches = ShuffledBatches(given.train, cfg.trainer.global_batch_size, seed=None)
    how = cfg.trainer, cfg.optimizer, hardware, Checkpoints(folder, 1), [], cfg.seed, given.longest
    model, steps = inputs.blueprint.build(), cfg.trainer.max_steps or 1
    progress = run(Plan(model, batches, steps, *how, loss=given.loss, source=given.source)).progress
    rewards, lengths = map(progress.series, ("train/reward", "train/reply_tokens"))
    return {"seconds": progress.seconds, "rewards": rewards, "lengths": lengths}


def run_trl(inputs: Inputs, hardware: Hardware, settings: dict) -> dict:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(prompts: list, completions: list, **_: Any) -> list[float]:
        return [
            brief.score(reply[0]["content"].strip(), "", {"messages": asked + reply})["credit"]
            for asked, reply in zip(prompts, completions, strict=True)
        ]

    cfg, (clock, times) = inputs.cfg, step_clock()
    model = inputs.blueprint.build()
    if settings.pop("bf16_weights", False):  # faster, but AdamW loses its small updates
        model = model.to(hardware.dtype)
    keep_freed_memory()  # cogexp's setting of the allocator saves TRL a quarter of its time too
    micro = settings.setdefault("per_device_train_batch_size", TRL_MICRO_BATCH)
    defaults = trl_defaults(hardware, GROUP * cfg.trainer.global_batch_size // micro, LR) | {
        "num_generations": GROUP,
        "max_completion_length": REPLY_TOKENS,
        "max_steps": cfg.trainer.max_steps,
        "shuffle_dataset": False,
        "seed": cfg.seed,
    }
    rows = [{"prompt": record["messages"][:-1]} for record in inputs.data.train.records]
    trainer = GRPOTrainer(
        model,
        reward,
        GRPOConfig(**defaults | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=inputs.data.tokenizer,
        callbacks=[clock],
    )
    trainer.train()
    lines = [line for line in trainer.state.log_history if "reward" in line]
    rewards, lengths = ([x[key] for x in lines] for key in ("reward", "completions/mean_length"))
    return {"seconds": sum(times), "rewards": rewards, "lengths": lengths}


def engines(inputs: Inputs, hardware: Hardware) -> None:
    """llama.cpp is not charged for the file that it would need anew after each step."""
    cfg, given, count = (
        inputs.cfg,
        inputs.training_set(hardware),
        inputs.cfg.trainer.global_batch_size,
    )
    prompts: Any = given.train[:count]
    objective = prepare_objective(inputs.blueprint.build(), cfg.trainer, hardware, prompts, 64)
    assert inputs.reward
    sampler = Sampler(objective, inputs.reward.ends, hardware.micro_tokens)
    lots, rows = np.random.default_rng(0).random((count, GROUP, REPLY_TOKENS)), []

    def timed(name: str, work: Any) -> None:
        wall, before = time.perf_counter(), sum(os.times()[:4])
        work()
        seconds = time.perf_counter() - wall, sum(os.times()[:4]) - before
        rows.append([name, *(f"{x:.2f}" for x in seconds)])

    timed(f"torch, {hardware.precision}", lambda: sampler.sample(prompts, lots, hardware))
    chats = [
        {"messages": inputs.data.train.records[x // GROUP]["messages"][:-1]}
        for x in range(count * GROUP)
    ]
    maker, how = Maker(inputs), Replying(REPLY_TOKENS, sampling=Sampling(temperature=1.0))
    full = maker.untrained()
    for file in (full.file, maker.quantized(full, "Q8_0").file):
        timed(f"llama.cpp, {file.level}", lambda x=file: reply_to_all(x.path, chats, how, None))
        timed(
            "  of which loading", lambda x=file: reply_to_all(x.path, chats[:1], Replying(1), None)
        )
    print(table([f"{len(chats)} rollouts", "seconds", "processor seconds"], rows))


def compare(options: argparse.Namespace) -> None:
    keys = ("precision", "steps", "prompts", "seed", "store")
    command = [__file__, *(f"--{key}={getattr(options, key)}" for key in keys)]
    rollouts, rows, ours = options.steps * options.prompts * GROUP, [], None
    for contender in ("cogexp", *options.trl):
        result = in_child(command, contender)
        name, seconds = (
            contender if contender == "cogexp" else f"TRL {contender}",
            result["seconds"],
        )
        ours = ours or seconds
        figures = (
            seconds,
            rollouts / seconds,
            seconds / ours,
            result["gb"],
            np.mean(result["lengths"]),
        )
        rows.append([name, *(f"{x:.2f}" for x in figures)])
        print(f"{name}: rewards", *(f"{x:.2f}" for x in result["rewards"]), flush=True)
    print(table(["", "seconds", "rollouts/s", "time ratio", "GB", "reply tokens"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=8, help="in a step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--trl", nargs="*", default=["{}"], help="GRPOConfig values as JSON, one for each TRL run"
    )
    parser.add_argument("--engines", action="store_true")
    parser.add_argument("--store", type=Path, default=Path("outputs/store"))
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    quieten()
    mute()
    if not (options.contender or options.engines):
        return compare(options)
    with tempfile.TemporaryDirectory() as folder:
        inputs, hardware = load(options, Path(folder)), choose_hardware("auto", options.precision)
        if options.engines:
            return engines(inputs, hardware)
        if options.contender == "cogexp":
            result = run_cogexp(inputs, hardware, Path(folder))
        else:
            result = run_trl(
                inputs, hardware, {"output_dir": folder} | json.loads(options.contender)
            )
    return print("\n" + json.dumps(result | {"gb": hardware.peak_memory_gb()}))


if __name__ == "__main__":
    main()
