"""The `hub` keys: publishing a finished run on the Hugging Face Hub."""

from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section
from cogexp.errors import ConfigError


@dataclass
class HubConfig(Section):
    prefix: ClassVar[str] = "hub."

    push: bool = False
    repo_id: str | None = None  # "name" or "owner/name"
    private: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.push and not self.repo_id:
            raise ConfigError("hub.push=true needs a name to push to: set hub.repo_id=OWNER/NAME.")
