import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict
from torch.utils.data import DataLoader

import cogexp
from cogexp import (
    CogexpError,
    CognitiveStateCallback,
    CognitiveTrainer,
    CognitiveTrainingConfig,
    create_instruction_dataset,
    prepare_dataset,
    quick_train,
)
from cogexp.core.results import read_metrics
from cogexp.models.memory import MemoryLanguageModel
from tests.report.test_hub import hub  # noqa: F401
from tests.tiny import tiny_tokenizer
from tests.training.helpers import random_model, same_weights

TOKENIZER = tiny_tokenizer()
TOKENIZER.pad_token = TOKENIZER.eos_token
PAIRS = [{"instruction": f"What is {n}?", "response": "It is " * n + "this."} for n in range(8)]
DATASET = create_instruction_dataset(PAIRS, TOKENIZER)
COLLATE = transformers.DataCollatorForSeq2Seq(TOKENIZER)


def model(family="llama"):
    return random_model(family, vocab_size=len(TOKENIZER))


def config(folder, **keys):
    small = {"batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 1, "num_epochs": 2}
    return CognitiveTrainingConfig(str(folder), learning_rate=3e-3, device="cpu", **small | keys)


def losses(folder):
    return [line["train/loss"] for line in read_metrics(folder) if line["step"]]


def test_twenty_steps_on_dolly_follow_transformers_trainer(shared_data, tmp_path):
    rows = Dataset.from_json(str(shared_data / "dolly" / "train.jsonl"), cache_dir=str(tmp_path))
    pairs = [{"instruction": x["instruction"][:80], "response": x["output"][:80]} for x in rows]
    dataset = create_instruction_dataset(pairs[:80], TOKENIZER, max_length=200)
    loader = DataLoader(dataset, batch_size=2, collate_fn=COLLATE)
    cfg = config(tmp_path, num_epochs=1, warmup_steps=3)
    CognitiveTrainer(model(), TOKENIZER, loader, cfg).train()

    arguments = transformers.TrainingArguments(
        tmp_path / "theirs",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=3e-3,
        weight_decay=0.01,
        warmup_steps=3,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    theirs = transformers.Trainer(model(), arguments, COLLATE, dataset)
    theirs.train()
    expected = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    assert len(expected) == 20
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)


def test_only_the_response_and_its_end_are_trained():
    for pair, row in zip(PAIRS, DATASET, strict=True):
        trained = [label for label in row["labels"] if label != -100]
        assert TOKENIZER.decode(trained) == pair["response"] + "<|im_end|>"
    own = create_instruction_dataset(
        [{"instruction": "{x}", "response": "answer"}], TOKENIZER, 99, "{instruction} {response}"
    )
    assert TOKENIZER.decode(own[0]["labels"][-2:]) == " answer<|im_end|>"  # merged with the space


def test_plain_text_loses_no_token():
    text = "the answer to the question " * 9
    parts = DatasetDict(train=Dataset.from_dict({"body": [text, " "]}))
    rows = prepare_dataset(parts, TOKENIZER, "body", max_length=8)["train"]["input_ids"]
    assert max(map(len, rows)) == 8
    joined = [rows[0][0], *(id for row in rows for id in row[1:])]
    assert TOKENIZER.decode(joined) == text + "<|im_end|>"


def test_train_returns_its_figures_and_save_opens_in_transformers(tmp_path):
    trainer = CognitiveTrainer(model(), TOKENIZER, DATASET, config(tmp_path), DATASET)
    output = trainer.train()
    assert output.global_step == 4
    assert output.training_loss == pytest.approx(sum(losses(tmp_path)) / 4)
    assert output.metrics["eval_loss"] < output.metrics["eval_loss_before"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(trainer.save())
    assert same_weights(saved, trainer.model)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_users_own_padded_rows_train_like_ours(tmp_path, side):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(DATASET.to_list())
    padded = [{key: column[row] for key, column in batch.items()} for row in range(8)]
    trainers = [
        CognitiveTrainer(model(), None, rows, config(tmp_path)) for rows in (DATASET, padded)
    ]
    assert trainers[0].train().training_loss == trainers[1].train().training_loss


@pytest.mark.parametrize("loader", [False, True])
def test_resume_is_exact_with_the_users_optimizer_scheduler_and_loader(tmp_path, loader):
    def trainer():
        own = model("gpt2")
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
        data = DataLoader(DATASET, 2, shuffle=True, collate_fn=COLLATE) if loader else DATASET
        cfg = config(tmp_path, save_steps=3, num_epochs=3, save_total_limit=None)
        return CognitiveTrainer(own, TOKENIZER, data, cfg, optimizer=optimizer, scheduler=scheduler)

    unbroken, resumed = trainer(), trainer()
    unbroken.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoints" / "step-3")
    assert same_weights(resumed.model, unbroken.model)
    rates = [line["train/lr"] for line in read_metrics(tmp_path)]
    assert rates == [0.1, 0.05, 0.05, 0.025, 0.025, 0.025]

    trainer().train()  # a new training neither resumes nor deletes the old one
    assert (tmp_path / "checkpoints-1" / "step-6").is_dir()
    assert trainer().train(resume_from_checkpoint=True).global_step == 6


def test_transformers_style_callbacks_subclassed_or_not(tmp_path):
    seen = []

    class Plain:
        def on_step_end(self, args, state, control, model=None, **kwargs):
            seen.append((state.global_step, args.learning_rate, type(model).__name__))

    class Stopper(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, **kwargs):
            seen.append(logs["loss"])
            control.should_training_stop = control.should_save = True

    cfg = config(tmp_path, logging_steps=2)
    output = CognitiveTrainer(model(), TOKENIZER, DATASET, cfg, None, [Plain(), Stopper()]).train()
    assert output.global_step == 2
    name = "LlamaForCausalLM"
    assert seen == [(1, 3e-3, name), (2, 3e-3, name), losses(tmp_path)[1]]
    assert (tmp_path / "checkpoints" / "step-2").is_dir()


def test_transformers_own_early_stopping(tmp_path):
    impatient = transformers.EarlyStoppingCallback(2, early_stopping_threshold=100)
    cfg = config(tmp_path, save_steps=1, num_epochs=9)
    output = CognitiveTrainer(model(), TOKENIZER, DATASET, cfg, DATASET, [impatient]).train()
    assert output.global_step == 3


def test_a_cognitive_model_is_watched_and_saved(tmp_path):
    own = MemoryLanguageModel(len(TOKENIZER), width=16)
    callbacks = [CognitiveStateCallback(log_every=4)]
    trainer = CognitiveTrainer(own, TOKENIZER, DATASET, config(tmp_path), callbacks=callbacks)
    trainer.train()
    logged = read_metrics(tmp_path)[-1]["cognitive/memory/values/norm"]
    assert logged == pytest.approx(own.memory.values.norm().item())
    assert (trainer.save(tmp_path / "saved") / "model.safetensors").is_file()


def test_quick_train_learns_saves_and_pushes(tmp_path, hub):  # noqa: F811
    trained = model().bfloat16()
    texts = ["the answer"] * 3
    output = quick_train(
        trained, TOKENIZER, texts, tmp_path, push_to_hub=True, hub_model_id="me/it"
    )
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert output.global_step == 1
    assert not same_weights(saved, model().bfloat16().float())  # 1e-5 would vanish in bf16
    assert hub.repos["me/it"]["private"]
    pushed = hub.repos["me/it"]["files"]["model.safetensors"]
    assert pushed == (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a"}], "row 0 has no input_ids"),
        ([], "no row with a token"),
        ([{"input_ids": [1, 9999]}], "token id 9999"),
        ([{"input_ids": [1, 2, 3], "labels": [2, 3, 4]}], "Do not shift"),
        (DatasetDict(train=DATASET), r'train_dataset\["train"\]'),
    ],
)
def test_errors_are_raised(tmp_path, rows, message):
    with pytest.raises(CogexpError, match=message):
        CognitiveTrainer(model(), TOKENIZER, rows, config(tmp_path)).train()


def test_everything_listed_is_importable():
    assert all(callable(getattr(cogexp, name)) for name in cogexp.__all__)


@pytest.mark.parametrize(
    "template",
    ["### Instruction:\n{instruction}\n\n### Response:\n{response}", 'Q {{"{q}"}}\nA: {response}!'],
)
def test_the_saved_template_asks_as_the_rows_were_trained(template, tiny_llama, tmp_path):
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from tests.tiny import tiny_tokenizer

    row = {"instruction": "the capital?", "q": "the capital?", "response": "the answer"}
    dataset = create_instruction_dataset([row], tiny_tokenizer(), instruction_template=template)
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    config = CognitiveTrainingConfig(output_dir=tmp_path)
    folder = CognitiveTrainer(model, tiny_tokenizer(), dataset.shuffle(), config).save()
    saved = PreTrainedTokenizerFast.from_pretrained(folder)
    chat = [{"role": "user", "content": "the capital?"}]
    served = saved.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert served == dataset[0]["input_ids"][: dataset[0]["labels"].count(-100)]
    chat.append({"role": "assistant", "content": "the answer"})
    whole = saved.apply_chat_template(chat, tokenize=False)
    assert whole.strip() == saved.decode(dataset[0]["input_ids"])
