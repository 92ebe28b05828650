"""The `data` group."""

import codecs
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.core.config.rules import Section, number
from cogexp.core.errors import ConfigError, suggest

# What a column can hold, and the column names that say so beyond doubt.
ROLES = {
    "instruction": ("instruction", "prompt", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer", "completion"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation", "contents"),
    "tools": ("tools", "functions", "tool_config"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "keep": ("keep",),
    "text": ("text",),
}
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_SET_BY_THE_DATA = ("messages", "tools", "add_generation_prompt")
TEXT_LENGTH = 1024


@dataclass
class DataConfig(Section):
    prefix: ClassVar[str] = "data."

    path: str = "rts"  # file, folder, glob, hub id, or the name of bundled data
    eval_path: str | None = None  # None: the bundled held-out part, or a seeded split of `path`
    test_path: str | None = None
    unlabelled: str | None = None  # requests without answers, for a teacher to answer
    off_topic: str | None = None  # requests that are to get `fallback.reply`
    subset: str | None = None  # of a hub data set; or a workbook's sheet
    split: str = "train"
    eval_split: str | None = None
    eval_fraction: float = number(0.1, at_least=0, below=1)
    # The split has its own seed, so that runs with different seeds can be ranked together.
    split_seed: int = 0
    columns: dict[str, str] = field(default_factory=dict)  # role -> column
    tools: str | None = None  # a JSON file with the tools of the chats that list none
    system: str | None = None  # the system prompt of the rows that have none
    encoding: str | None = None  # of files that are not UTF-8 or UTF-16. None: Windows-1252
    # None: chats are as long as the model allows, and plain text fills rows of TEXT_LENGTH.
    max_length: int | None = number(None, at_least=2)
    shuffle: bool = True
    skip_bad_rows: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path:
            raise ConfigError("data.path is empty. Name a file, a folder, a glob or a hub id.")
        self.columns = _by_role(self.columns)
        if self.encoding is not None:
            try:
                codecs.encode("", self.encoding).decode(self.encoding)
            except (LookupError, TypeError, AttributeError) as error:
                raise ConfigError(
                    f"data.encoding={self.encoding} is not known. Examples: cp1251, shift_jis, gbk."
                ) from error
        for name in _SET_BY_THE_DATA:
            if name in self.template_kwargs:
                raise ConfigError(f"data.template_kwargs.{name} comes from the data. Remove it.")
        for name in map(str, self.template_kwargs):
            if not name.isidentifier():
                raise ConfigError(f"data.template_kwargs.{name} is no name of a variable.")


def _by_role(columns: dict[str, str]) -> dict[str, str]:
    """`columns` with synonyms such as `answer` replaced by their role."""
    by_role = {}
    for name, column in columns.items():
        if name not in _ROLE_OF:
            raise ConfigError(f"data.columns.{name} is not known. {suggest(name, _ROLE_OF)}")
        if _ROLE_OF[name] in by_role:
            raise ConfigError(f"data.columns names the {_ROLE_OF[name]} column twice. Keep one.")
        by_role[_ROLE_OF[name]] = column
    return by_role
