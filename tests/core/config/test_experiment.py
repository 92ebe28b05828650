import inspect

import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from hydra.utils import get_object

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.config.training import SHIPPED_ARGUMENTS
from cogexp.core.errors import ConfigError
from cogexp.launch import overrides
from cogexp.launch.job import read_config
from cogexp.launch.start import CONF, register_defaults

OVERLAYS = ("experiment", "launcher", "sweeper")
SHIPPED = [
    f"{'+' * (path.parent.name in OVERLAYS)}{path.parent.name}={path.stem}"
    for path in sorted(CONF.glob("*/*.yaml"))
]


def load(*arguments):
    register_defaults("launch")
    with initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            return read_config(compose("config", list(map(overrides.quoted, arguments))))[0]
        except HydraException as error:
            raise overrides.explain(error, CONF) from error


@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_file_gives_a_valid_config(choice):
    needed = ["objective.teacher=teacher"] if choice == "objective=distill" else []
    needed += ["objective.reward=exact_match"] * choice.endswith("=grpo")
    assert load(choice, *needed).unread_keys() == []


def test_groups_and_keys_reach_their_typed_fields():
    cfg = load("optimizer=sgd", "precision=bf16", "trainer.epochs=2", "gguf_eval.quant=q4_0")
    assert (cfg.optimizer._target_, cfg.optimizer.arguments) == (
        "torch.optim.SGD",
        {"momentum": 0.9},
    )
    assert (cfg.precision.name, cfg.gguf_eval.levels) == ("bf16", ["Q4_0"])
    assert type(cfg.trainer.epochs) is float
    assert load("+data.columns.output=reply").data.columns == {"output": "reply"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("+optimizer.typo=1", "optimizer.typo is not a config key. The nearest is optimizer."),
        ("+optimizer.beta=1", "Did you mean optimizer.betas?"),
        ("optimizer.amsgrad=true", "+optimizer.amsgrad"),
        ("+trainer.max_step=1", "Did you mean trainer.max_steps?"),
        ("+model.lora=1", "Did you mean model.lora_"),
        ("+callbacks.sample.every=1", "Did you mean callbacks.samples?"),
        ("+callbacks.eval.evry=1", "Did you mean callbacks.eval.every?"),
        ("+sede=1", "Did you mean seed?"),
        ("gguf_eval.quant=[Q8_0,Q4_KM]", "Did you mean Q4_K_M?"),
        ("precision=bf17", "Did you mean bf16?"),
        ("experiment=instruct", "+experiment"),
        ("+experiment=instrct", "Did you mean instruct?"),
        ("data.columns.output=reply", "+data.columns.output"),
        ("trainer.epochs=many", "trainer.epochs=many must be a valid number"),
        ("trainer.global_batch_size=0", "must be at least 1"),
        ("optimizer.lr=nan", "must be a finite number"),
        ("optimizer.lr=1,2", "Add -m"),
        ("optimizer._target_=torch.optim.Absent", "cannot be imported"),
        ("model.name=null", "No model is chosen"),
        ("model.load_in_4bit=true", "lora_rank"),
        ("seed=${absent}", "absent"),
    ],
)
def test_a_mistake_gets_one_line(argument, message):
    with pytest.raises(ConfigError) as caught:
        load(argument)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("choice", ["objective=dpo", "+experiment=dpo"])
def test_dpo_gets_a_rate_that_keeps_the_replies(choice):
    assert load(choice).optimizer.lr == 1e-5


def test_a_scored_text_is_never_calibrated_on():
    with pytest.raises(ConfigError, match="another text"):
        load("gguf_eval.text=a.txt", "gguf_eval.calibration=./a.txt")


def test_any_optimizers_arguments_are_held_to_its_signature():
    own = "optimizer=sgd", "optimizer._target_=torch.optim.RMSprop"
    assert load(*own, "+optimizer.alpha=0.9").optimizer.arguments["alpha"] == 0.9
    with pytest.raises(ConfigError, match=r"Did you mean optimizer\.alpha"):
        load(*own, "+optimizer.alfa=0.9")


@pytest.mark.parametrize("target", SHIPPED_ARGUMENTS)
def test_the_listed_arguments_are_torchs(target):
    real = set(inspect.signature(get_object(target)).parameters)
    assert {*SHIPPED_ARGUMENTS[target], "params", "lr", "weight_decay"} == real


@pytest.mark.parametrize(
    "path", ["données/é.csv", "my data (1).csv", "it's.csv", "a=b.csv", "chats/**/*.jsonl"]
)
def test_a_path_needs_no_quoting_for_hydra(path):
    assert load(f"data.path={path}").data.path == path


def test_a_target_size_needs_no_level():
    assert QuantizingConfig(quant=None, target_mb=85).levels == ["85MB"]


@pytest.mark.parametrize(
    ("key", "reader"),
    [
        ("objective.beta=0.3", "objective=dpo"),
        ("objective.top_k=8", "objective=distill objective.teacher=a"),
        ("shrink.effort=2", "shrink.layers=2"),
        ("shrink.effort=2", "+experiment=smallest"),
        ("shrink.common_tokens=5", "shrink.vocabulary=true"),
        ("model.lora_alpha=4", "+experiment=lora"),
        ("gguf_eval.calibration=a.txt", "gguf_eval.method=imatrix"),
        ("gguf_eval.tuning_tokens=512", "gguf_eval.target_mb=80"),
        ("gguf_eval.rubric=kind", "gguf_eval.judge=a.gguf"),
    ],
)
def test_a_key_that_nothing_reads_is_named(key, reader):
    (sentence,) = load(key).unread_keys()
    assert sentence.startswith(f"{key.partition('=')[0]} has no effect without")
    assert load(key, *reader.split()).unread_keys() == []
