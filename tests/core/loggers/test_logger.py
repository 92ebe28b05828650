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


def test_a_service_that_hangs_costs_a_small_share_of_the_time_and_is_tried_again(
    monkeypatch, capsys
):
    now, sent = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class HangsAtFirst:
        def metrics(self, values, step):
            if now[0] < 3000:
                now[0] += 30
                raise TimeoutError("no answer")
            sent.append(step)

    logger = Logger(HangsAtFirst(), "the service")
    for step in range(6000):
        now[0] += 1
        logger.metrics({"train/loss": 1.0}, step)
    assert now[0] <= 6000 * 1.03
    assert sent[-1] == 5999
    assert capsys.readouterr().err.count("Warning") == 1
