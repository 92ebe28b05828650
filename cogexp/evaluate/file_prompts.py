"""Posing cases with a GGUF file's own template and tokenizer, in a child process."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp.evaluate.cases import Case
from cogexp.evaluate.questions import Asking, Question, pose
from cogexp.evaluate.tool_calls.suites import features_of
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.llama.child import run_in_child

if TYPE_CHECKING:
    from cogexp.runtime.llama.vocabulary import Vocabulary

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


class FileTokenizer:
    """As much of a transformers tokenizer as rendering needs."""

    def __init__(self, vocabulary: "Vocabulary", for_tools: bool) -> None:
        self._vocabulary = vocabulary
        named = vocabulary.chat_template("tool_use") if for_tools else None
        self.chat_template = named or vocabulary.chat_template()
        tokens = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        self.special_tokens_map = {
            name: vocabulary.detokenize([token])
            for name, token in tokens.items()
            if token is not None
        }
        self.eos_token = self.special_tokens_map.get("eos_token")

    def get_chat_template(self, tools: Any = None) -> str | None:
        return self.chat_template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._vocabulary.tokenize(text, add_special=add_special_tokens)
