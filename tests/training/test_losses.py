from dataclasses import replace

import numpy as np
import pytest
import torch

from cogexp.core.config.training import TrainerConfig
from cogexp.core.store import Store
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.log_probs import with_reference, with_top_tokens
from cogexp.training.losses import count_trained, distill, dpo
from cogexp.training.objective import Objective
from tests.tiny import tiny_tokenizer
from tests.training.helpers import CPU, VOCABULARY, random_examples, random_model

HOW = TrainerConfig(), Hardware(CPU, "fp32")
BOTH = pytest.mark.parametrize("kind", [Objective, PackedObjective])


def other_model():
    return random_model(intermediate_size=40)


def loss_and_gradients(kind, examples, loss, budget=60):
    objective, total = kind(random_model(), CPU), 0
    with objective.active():
        for group in objective.split(examples, budget):
            part = objective(group, 1 / loss.count(examples), loss)
            part.backward()
            total += part.item()
    return total, [weight.grad for weight in objective.model.parameters()]


@BOTH
def test_dpo_has_the_loss_and_gradients_of_trl(kind, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    random = np.random.RandomState(0)
    rows = [
        {
            name: random.randint(3, VOCABULARY, random.randint(2, 20)).tolist()
            for name in ("prompt_ids", "chosen_ids", "rejected_ids")
        }
        for _ in range(5)
    ]

    def side(row, name):
        ids = np.array(row["prompt_ids"] + row[name], np.int32)
        return Example(ids, np.arange(len(ids)) >= len(row["prompt_ids"]))

    pairs = [replace(side(x, "chosen_ids"), rejected=side(x, "rejected_ids")) for x in rows]
    pairs = list(with_reference(pairs, "key", other_model, *HOW, Store(tmp_path)))
    loss, gradients = loss_and_gradients(kind, pairs, dpo(beta=0.3))

    settings = {"beta": 0.3, "use_cpu": True, "bf16": False, "report_to": "none"}
    trainer = trl.DPOTrainer(
        random_model(),
        other_model(),
        trl.DPOConfig(tmp_path, **settings),
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=tiny_tokenizer(),
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    theirs.backward()
    assert loss == pytest.approx(theirs.item(), rel=1e-4)
    torch.testing.assert_close(
        gradients, [x.grad for x in trainer.model.parameters()], atol=2e-5, rtol=1e-3
    )


@BOTH
def test_distilling_all_tokens_is_the_kl_divergence_mixed_with_cross_entropy(kind, tmp_path):
    examples = random_examples(0, shared=True, longest=30)
    taught = list(with_top_tokens(examples, "key", other_model, VOCABULARY, *HOW, Store(tmp_path)))
    loss, gradients = loss_and_gradients(kind, taught, distill(teacher_weight=0.75))
    model, teacher, total = random_model(), other_model(), 0
    for example in examples:
        ids, trained = torch.tensor(example.ids).long(), torch.tensor(example.trained[1:])
        ours, theirs = (
            x(ids[None]).logits[0, :-1][trained].log_softmax(-1) for x in (model, teacher)
        )
        total += 0.75 * torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        total += 0.25 * torch.nn.functional.nll_loss(ours, ids[1:][trained], reduction="sum")
    (total := total / count_trained(examples)).backward()
    assert loss == pytest.approx(total.item(), rel=1e-4)
    torch.testing.assert_close(
        gradients, [x.grad for x in model.parameters()], atol=2e-5, rtol=1e-3
    )


def test_a_student_that_equals_its_teacher_has_nothing_to_learn_from_a_top_k(tmp_path):
    taught = with_top_tokens(random_examples(1), "key", random_model, 4, *HOW, Store(tmp_path))
    loss, gradients = loss_and_gradients(PackedObjective, list(taught), distill(1.0))
    assert abs(loss) < 1e-5 and max(x.abs().max() for x in gradients) < 1e-5
