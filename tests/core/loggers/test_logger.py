import sys
import time
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.errors import ConfigError
from cogexp.core.loggers import Logger, check_logger, open_logger

CONF = Path(__file__).parents[3] / "conf" / "logger"


@pytest.mark.parametrize("name", ["wandb", "mlflow", "none"])
def test_each_shipped_config_selects_its_logger(name):
    assert LoggerConfig(**OmegaConf.load(CONF / f"{name}.yaml")).name == name


@pytest.mark.parametrize("keys", [{"name": "wand"}, {"tags": "a"}, {"project": "a/b"}])
def test_wrong_keys_are_refused(keys):
    with pytest.raises(ConfigError, match=f"logger.{next(iter(keys))}"):
        LoggerConfig(**keys)


def test_none_writes_and_says_nothing(tmp_path, capsys):
    with open_logger(LoggerConfig("none", upload_gguf=True), tmp_path, {}) as logger:
        logger.metrics({"train/loss": 1.0}, 1)
        logger.upload("gguf", "F16", tmp_path)
    assert (list(tmp_path.iterdir()), capsys.readouterr().err) == ([], "")


def test_a_missing_extra_is_reported_with_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ConfigError, match=r"\[mlflow\]"):
        check_logger(LoggerConfig("mlflow"))


def test_one_failure_costs_no_later_point(capsys):
    sent = []

    class FailsOnce:
        def metrics(self, values, step):
            if step == 0:
                time.sleep(0.05)
                raise TimeoutError("no answer")
            sent.append(step)

    logger = Logger(FailsOnce(), "the service")
    for step in range(49):
        logger.metrics({"train/loss": 1.0}, step)
    assert sent == list(range(1, 49))
    assert capsys.readouterr().err.count("Warning") == 1
