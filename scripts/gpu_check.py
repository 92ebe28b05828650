"""Each GPU path against its plain twin, on random models of real shapes.

    scripts/gpu-check              # on the GPU
    scripts/gpu-check --small      # tiny models, on any device

It exits with 1 if a check fails, and ends with speed and memory beside transformers' Trainer.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from cogexp.core import console
from cogexp.core.config.training import ModelConfig, OptimizerConfig, TrainerConfig
from cogexp.core.errors import first_line
from cogexp.core.libraries import quieten
from cogexp.core.store import Store
from cogexp.data.examples import Example
from cogexp.making.quantize.tuned.gradients import save_sensitivity
from cogexp.making.quantize.tuned.network import Network
from cogexp.making.quantize.tuned.tuner import Tuner, stored_rows
from cogexp.models.compute import packing
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.compute.heap import release_memory
from cogexp.models.families import EMBEDDINGS, FAMILIES
from cogexp.models.lora import add_adapter
from cogexp.models.parts import trainable
from cogexp.runtime.llama.files import decoded
from cogexp.runtime.llama.header import read_header
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.log_probs import with_reference, with_top_tokens
from cogexp.training.loop import ShuffledBatches
from cogexp.training.losses import GRPO, SFT, Loss, distill, dpo
from cogexp.training.objective import Objective, padded
from cogexp.training.rollouts import Group
from cogexp.training.sampling import Prompt, Sampler
from cogexp.training.setup import Plan, prepare_objective, run

_KEYS = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
# By model type: the widths of SmolLM2-135M, Qwen3-0.6B and Gemma 3 270M.
SHAPES = {
    "llama": (576, 1536, 9, 3, 64, 49152),
    "qwen3": (1024, 3072, 16, 8, 128, 151936),
    "gemma3_text": (640, 2048, 4, 1, 256, 262144),
}
TIMED = {  # model type, layers, LoRA rank
    "SmolLM2-135M": ("llama", 30, 0),
    "Qwen3-0.6B": ("qwen3", 28, 0),
    "Qwen3-0.6B, LoRA": ("qwen3", 28, 16),
}
SMALL = (64, 64, 2, 1, 32, 300)
TOLERANCE = {"fp32": 2e-3, "bf16": 0.1, "fp16": 0.03}  # of the gradient, relative
BATCH = 16


@dataclass
class Checks:
    hardware: Hardware
    small: bool
    folder: Path

    def model(self, kind: str = "llama", layers: int = 2, seed: int = 0, rank: int = 0) -> Any:
        sizes = dict(zip(_KEYS.split(), SMALL if self.small else SHAPES[kind], strict=True))
        torch.manual_seed(seed)
        config = AutoConfig.for_model(
            kind, **sizes, num_hidden_layers=layers, tie_word_embeddings=True
        )
        with self.hardware.device:
            model = AutoModelForCausalLM.from_config(config)
        return add_adapter(model, ModelConfig(name="random", lora_rank=rank)) if rank else model

    def rows(self, count: int = BATCH) -> list[Example]:
        """A shared system prompt, then a question and an answer of any length."""
        random, unit = np.random.RandomState(0), 4 if self.small else 48
        system = random.randint(3, 300, unit)
        rows = [
            np.append(system, random.zipf(1.3, random.randint(unit, 6 * unit)) % 297 + 3)
            for _ in range(count)
        ]
        return [Example(x.astype(np.int32), np.arange(len(x)) >= 1.5 * unit) for x in rows]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def twins(self, model: Any, rows: list[Example], loss: Loss, precision: str) -> str:
        hardware = replace(self.hardware, precision=precision)
        fast = prepare_objective(model, TrainerConfig(), hardware, rows, 400)
        assert isinstance(fast, PackedObjective), "the fast path was refused"
        scale = 1024.0 if precision == "fp16" else 1.0  # as the loss scaler would

        def gradient(objective: Objective, context: Callable[[], Any]) -> torch.Tensor:
            with objective.active():
                with context():
                    value = objective(rows, scale / loss.count(rows), loss)
                parts = torch.autograd.grad(value, list(trainable(model).values()))
            return torch.cat([part.flatten() for part in parts])

        exact = gradient(Objective(model, hardware.device), nullcontext)
        gap = float((gradient(fast, hardware.autocast) - exact).norm() / exact.norm())
        assert gap < TOLERANCE[precision], f"the gradient is off by {gap:.2%}"
        return f"gradient within {gap:.3%}"

    def fast_path(self, kind: str, precision: str, count: int = 6) -> str:
        return self.twins(self.model(kind), self.rows(count), SFT, precision)

    def lora(self) -> str:
        model = self.model(rank=16)
        for weight in trainable(model).values():
            weight.data.normal_(std=0.02)
        return self.twins(model, self.rows(6), SFT, self.hardware.precision)

    def loss(self, name: str) -> str:
        rows, other = self.rows(6), partial(self.model, seed=1)
        how = TrainerConfig(), self.hardware, Store(self.new_folder())
        if name == "distill":
            rows, loss = list(with_top_tokens(rows, name, other, 16, *how)), distill(0.75)
        else:
            pairs = [replace(a, rejected=b) for a, b in zip(rows[:3], rows[3:], strict=True)]
            rows, loss = list(with_reference(pairs, name, other, *how)), dpo(0.01)
        return self.twins(self.model(), rows, loss, self.hardware.precision)

    def grpo(self) -> str:
        """The shared cache against the model's own forward pass, and then the loss's twins."""
        model, rows = self.model(), self.rows(4)
        prompts = [
            Prompt(x.ids, np.arange(1, len(x.ids) + 1) == len(x.ids), max_tokens=40) for x in rows
        ]
        lots = np.random.default_rng(0).random((len(rows), 8, 40))
        fast = prepare_objective(model, TrainerConfig(), self.hardware, rows, 400)
        groups = Sampler(fast, range(20), 4096).sample(prompts, lots, self.hardware)
        made = [Group(*x, list(range(8))).examples(1) for x in zip(prompts, groups, strict=True)]
        with torch.no_grad():
            exact = next(Objective(model, self.hardware.device).predict(made[0]).log_probs())
        entropy = sum(rollout.entropy for rollout in groups[0])
        gap = abs(entropy / float(torch.special.entr(exact.exp()).sum()) - 1)
        assert gap < 1e-2, f"the entropy is off by {gap:.2%}"
        return self.twins(model, made[0] + made[1], GRPO, self.hardware.precision)

    def plan(self, model: Any, steps: int, folder: Path, save_steps: int = 0) -> Plan:
        batches = ShuffledBatches(self.rows(steps * BATCH), BATCH, seed=None)
        cfg, checkpoints = TrainerConfig(save_steps=save_steps), Checkpoints(folder, 1)
        return Plan(
            model, batches, steps, cfg, OptimizerConfig(), self.hardware, checkpoints, [], 0, 400
        )

    def resume(self) -> str:
        whole, again = (self.plan(self.model(), 5, folder, 3) for folder in [self.new_folder()] * 2)
        run(whole)
        state = again.checkpoints.newest_state()
        assert state and state["progress"]["step"] == 3, "there is no checkpoint"
        run(again, state)
        start, first, second = (
            torch.nn.utils.parameters_to_vector(x.parameters()).detach()
            for x in (self.model(), whole.model, again.model)
        )
        gap = float((first - second).norm() / (first - start).norm())
        assert gap < 0.02, (
            f"the weights are off by {gap:.2%} of the update"
        )  # a GPU adds in any order
        return f"weights within {gap:.3%} of the update"

    @torch.no_grad()
    def tuner(self) -> str:
        model, folder, rows = self.model(), self.new_folder(), self.rows(3 * BATCH)
        model.save_pretrained(folder)
        unseen = padded(rows[:4])["input_ids"].to(model.device)
        exact = model(unseen).logits.log_softmax(-1)

        def divergence(hardware: Hardware | None) -> float:
            path = plain_q4_0(model, self.new_folder() / "Q4_0.gguf")
            if hardware:
                network = Network(folder, hardware, tied=True)
                with network.lean_rotary():
                    batches = [
                        network.batch(packing.pack(rows[at : at + 4]))
                        for at in range(4, len(rows), 4)
                    ]
                    save_sensitivity(network, batches, sensitivity := self.new_folder())
                    Tuner(network, batches, sensitivity, path, path.parent).run()
            found = with_weights_of(path, self.model())(unseen).logits.log_softmax(-1)
            return float((exact.exp() * (exact - found)).sum(-1).mean())

        own = replace(
            self.hardware, precision="bf16" if self.hardware.precision == "bf16" else "fp32"
        )
        plain, twin, ours = map(divergence, (None, Hardware(torch.device("cpu"), "fp32"), own))
        figures = f"KL {ours:.2g}; {twin:.2g} on the processor, {plain:.2g} untuned"
        assert ours < min(plain, 1.3 * twin), figures
        return figures

    def speeds(self, kind: str, layers: int, rank: int) -> list[str]:
        """Tokens a second of each trainer, then the peak memory of each."""
        steps, layers = (3, 2) if self.small else (36, layers)
        rows, warm = self.rows(steps * BATCH), steps // 3  # the first steps are slower
        tokens = sum(len(row.ids) for row in rows[warm * BATCH :])
        rates, peaks = [], []
        for train in (self._ours, self._theirs):
            release_memory()
            if self.hardware.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            ends: list[float] = []

            def tick(ends: list[float] = ends) -> None:
                torch.ones(1, device=self.hardware.device).item()  # waits for the device
                ends.append(time.perf_counter())

            train(self.model(kind, layers, rank=rank), steps, tick)
            rates.append(tokens / (ends[-1] - ends[warm - 1]))
            peaks.append(f"{self.hardware.peak_memory_gb():.2f}")
        return [*(f"{rate:,.0f}" for rate in rates), f"{rates[0] / rates[1]:.2f}", *peaks]

    def _ours(self, model: Any, steps: int, tick: Callable[[], None]) -> None:
        from cogexp.training.loop import Callback

        clock = type("Clock", (Callback,), {"on_step_end": lambda *_: tick()})()
        run(replace(self.plan(model, steps, self.new_folder()), callbacks=[clock]))

    def _theirs(self, model: Any, steps: int, tick: Callable[[], None]) -> None:
        precision = self.hardware.precision
        arguments = TrainingArguments(
            str(self.new_folder()),
            per_device_train_batch_size=BATCH,
            max_steps=steps,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            use_cpu=self.hardware.device.type == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        clock = type("Clock", (TrainerCallback,), {"on_step_end": lambda *_, **__: tick()})()
        rows: Any = self.rows(steps * BATCH)
        trainer = Trainer(model, arguments, padded, rows, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def plain_q4_0(model: Any, path: Path) -> Path:
    """The matrices alone, rounded by the gguf package: all of a file that the tuner reads."""
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q4_0
    for name, weight in model.named_parameters():
        for own, values in FAMILIES["llama"].in_gguf(name, weight.cpu(), model.config).items():
            if values.dim() == 2:
                own_kind = gguf.GGMLQuantizationType.Q8_0 if own == EMBEDDINGS else kind
                writer.add_tensor(own, gguf.quantize(values.numpy(), own_kind), raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_weights_of(path: Path, model: Any) -> Any:
    tensors = {tensor.name: tensor for tensor in read_header(path).tensors}
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            for own, rows in FAMILIES["llama"].file_rows(name, len(weight), model.config).items():
                values = decoded(stored_rows(path, tensors[own]), tensors[own].type)
                assert values is not None
                weight.data[rows] = torch.from_numpy(values).to(weight.device)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    quieten()
    console.mute()
    hardware = choose_hardware("auto", "auto")
    is_cuda = hardware.device.type == "cuda"
    if not (is_cuda or small):
        sys.exit("torch finds no CUDA device. --small runs tiny models on the processor.")
    name = torch.cuda.get_device_name() if is_cuda else hardware.device.type
    print(f"torch {torch.__version__} on {name}, in {hardware.precision}", flush=True)
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        own = Checks(hardware, small, Path(folder))
        precisions = dict.fromkeys(["fp32", hardware.precision, *["fp16"] * is_cuda])
        checks: dict[str, Callable[[], str]] = {
            **{f"fast path, {x}": partial(own.fast_path, "llama", x) for x in precisions},
            **{
                f"fast path, {x}": partial(own.fast_path, x, hardware.precision)
                for x in list(SHAPES)[1:]
            },
            "fast path, one row": partial(own.fast_path, "qwen3", hardware.precision, 1),
            "fast path, many rows": partial(own.fast_path, "llama", hardware.precision, 32),
            "LoRA": own.lora,
            **{x: partial(own.loss, x) for x in ("distill", "dpo")},
            "grpo": own.grpo,
            "resume": own.resume,
            "tuner": own.tuner,
        }
        for title, check in checks.items():
            start = time.perf_counter()
            try:
                outcome = f"ok      {title}: {check()}"
            except Exception as error:  # one path's fault must not hide the others'
                traceback.print_exc()
                outcome, failures = (
                    f"FAILED  {title}: {type(error).__name__}: {first_line(error)}",
                    failures + 1,
                )
            print(f"{outcome} ({time.perf_counter() - start:.0f} s)", flush=True)
        header = ["shape", "tokens/s", "Trainer's", "ratio", "peak GB", "Trainer's"]
        print(console.table(header, [[name, *own.speeds(*how)] for name, how in TIMED.items()]))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
