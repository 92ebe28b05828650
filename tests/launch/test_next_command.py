import shlex

import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.results import QuantResult, RunResult
from cogexp.launch.next_command import tuning_hint
from cogexp.launch.overrides import quoted


@pytest.mark.parametrize(
    "typed", ["data.path=${oc.env:ROWS}", "data.path=é.csv", "data.system='Be brief, and kind.'"]
)
def test_the_suggested_command_keeps_what_was_typed(typed):
    result = RunResult(quants=[QuantResult(level="Q4_0")])
    hint = tuning_hint(QuantizingConfig(), result, [quoted(typed)])
    assert typed in shlex.split(hint.splitlines()[-1])


def test_the_suggested_command_has_no_secret_of_a_url():
    result, typed = RunResult(quants=[QuantResult(level="Q4_0")]), "http://me:pw@host/v1?key=k"
    hint = tuning_hint(QuantizingConfig(), result, [quoted(f"objective.teacher={typed}")])
    assert "objective.teacher='http://…@host/v1?…'" in shlex.split(hint.splitlines()[-1])
