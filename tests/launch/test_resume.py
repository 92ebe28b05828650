import os
import random
import signal
import time

import pytest

from cogexp.core.results import read_metrics, read_result

STEPS = 12
JOB = (
    *("gguf_eval=none", f"trainer.max_steps={STEPS}", "trainer.save_steps=1"),
    "+model.config.attention_dropout=0.1",
)


def weights(run):
    return (run.folder / "model" / "model.safetensors").read_bytes()


def steps(folder):
    return [line["step"] for line in read_metrics(folder)]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_kill_9_at_any_moment_and_the_same_command_gives_the_same_bits(launch, precision, rank):
    job = (*JOB, f"precision={precision}", f"model.lora_rank={rank}")
    job += ("model.lora_dropout=0.1",) * bool(rank)
    unbroken = launch(*job, "store=other")

    chance = random.Random(rank)
    for after, during_save in ((2, True), (6, False)):
        run = launch.start(*job)
        run.wait_for(lambda run=run, after=after: len(steps(run.folder)) > after)
        if during_save:
            run.wait_for(lambda: any(launch.store.glob("train/*.work/checkpoints/.saving")))
        else:
            time.sleep(chance.random() * 0.02)
        run.process.kill()
        run.wait(-signal.SIGKILL)

    final = launch(*job, "trainer.save_steps=5")
    assert final.result["train"]["resumed_from_step"] >= 5
    assert weights(final) == weights(unbroken)
    assert steps(final.folder) == list(range(STEPS + 1))


def test_sigterm_saves_and_a_checkpoint_can_be_named_by_hand(launch):
    job = (*JOB, "trainer.max_steps=40", "trainer.save_steps=0")
    stopped = launch.start(*job)
    stopped.wait_for(lambda: len(steps(stopped.folder)) > 1)
    os.killpg(stopped.process.pid, signal.SIGTERM)
    assert "is saved. The same command goes on" in stopped.wait(130).result["error"]

    (checkpoint,) = launch.store.glob("train/*.work/checkpoints/step-*")
    by_hand = launch(*job, f"trainer.resume_from={checkpoint}")
    again = launch(*job)
    assert f"step-{again.result['train']['resumed_from_step']}" == checkpoint.name
    assert (
        by_hand.result["train"]["resumed_from_step"] == again.result["train"]["resumed_from_step"]
    )
    assert weights(by_hand) == weights(again)


def test_two_copies_of_one_command_train_once(launch):
    runs = [launch.start("gguf_eval=none") for _ in range(2)]
    assert sorted(run.wait().result["train"]["reused"] for run in runs) == [False, True]


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_two_processes_give_one_processs_losses(launch, strategy):
    # 27 rows: an epoch's steps take 13, 13 and 1, so the last leaves one process with nothing.
    job = ("trainer.global_batch_size=13", "trainer.max_steps=5", "trainer.micro_tokens=60")
    job += ("trainer.save_steps=2", "optimizer.lr=1e-3", "gguf_eval.quant=[]")
    alone = launch(*job, "store=other")
    assert alone.result["train"]["examples"] == 53

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    resume = f"trainer.resume_from={alone.folder / 'checkpoints' / 'step-2'}"
    both = launch.command(torchrun, *job, f"trainer.strategy={strategy}", resume)
    folder = both.folder
    assert both.output.count("Exported the F16 file") == 1
    for ours, theirs in zip(read_metrics(folder), read_metrics(alone.folder), strict=True):
        for name in {"train/loss", "train/grad_norm", "eval/loss"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    shipped = read_result(folder).quants[0].eval_loss
    assert shipped == pytest.approx(alone.result["quants"][0]["eval_loss"], rel=1e-3)

    # What two processes saved, one can go on from.
    back = launch(*job, "gguf_eval=none", f"trainer.resume_from={folder / 'checkpoints/step-4'}")
    assert back.result["train"]["eval_loss"] == pytest.approx(
        alone.result["train"]["eval_loss"], rel=1e-4
    )
