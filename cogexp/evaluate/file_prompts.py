"""Posing cases with a GGUF file's own template and tokenizer, in a child process."""

from pathlib import Path

from cogexp.evaluate.cases import Case
from cogexp.evaluate.questions import Asking, Question, pose
from cogexp.evaluate.tool_calls.suites import features_of
from cogexp.runtime.asking import FileTokenizer
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.llama.child import run_in_child

# Jinja's sandbox does not stop a template that loops for ever.
_SECONDS, _SECONDS_A_CASE = 120, 0.5


def pose_for_file(
    path: Path, cases: list[Case], asking: Asking
) -> tuple[list[Question], list[str]]:
    """The questions, and what had to be added to the file's template for them."""
    timeout = _SECONDS + _SECONDS_A_CASE * len(cases)
    doing = f"rendering the chat template of {path}"
    return run_in_child(_pose, path, cases, asking, doing=doing, timeout=timeout)


def _pose(path: Path, cases: list[Case], asking: Asking) -> tuple[list[Question], list[str]]:
    from cogexp.runtime.llama.vocabulary import Vocabulary

    # A reply's length is limited, unless the user has made room for thoughts.
    switches = {} if asking.max_tokens else {"enable_thinking": False}
    features = features_of(cases)
    with Vocabulary(path) as vocabulary:
        tokenizer = FileTokenizer(vocabulary, "tools" in features)
        changes = amend_template(tokenizer, features, switches)
        return pose(cases, tokenizer, asking), changes
