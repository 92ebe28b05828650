"""The `data` group."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.config.rules import Section, number


@dataclass
class DataConfig(Section):
    prefix: ClassVar[str] = "data."

    path: str = "rts"  # file, folder, glob, hub id, or the name of bundled data
    eval_path: str | None = None  # None: the bundled held-out part, or a seeded split of `path`
    test_path: str | None = None
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    eval_fraction: float = number(0.1, at_least=0, below=1)
    # The split has its own seed, so that runs with different seeds can be ranked together.
    split_seed: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    max_length: int = number(1024, at_least=2)
    shuffle: bool = True
    skip_bad_rows: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
