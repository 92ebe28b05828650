import pytest

from cogexp.core.loggers import Logger
from cogexp.core.results import ExampleResult, RunResult, read_examples
from cogexp.flows import run
from cogexp.flows.run_folder import RunFolder


def test_ctrl_c_keeps_the_replies_that_were_scored(tmp_path, monkeypatch):
    line = ExampleResult("Q4_0", "0", reply="refund", scores={"label_accuracy": 1.0})

    def score_one_and_stop(cfg, store, folder):
        folder.examples.append(line)
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "_make_and_score", score_one_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run.run_flow(None, None, RunFolder(tmp_path, Logger(), RunResult()))
    assert read_examples(tmp_path) == [line]
