"""The keys for what leaves the run folder: `logger` and `hub`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.core.config.rules import Section, one_of
from cogexp.core.errors import ConfigError


@dataclass
class LoggerConfig(Section):
    prefix: ClassVar[str] = "logger."

    name: str = one_of("wandb", "mlflow", "none")
    group: str | None = None  # None: a sweep's jobs are grouped under the sweep's name
    tags: Any = field(default_factory=list)  # a list of words, or a mapping
    upload_examples: bool = False  # the user's rows, replies to them, and the report
    upload_checkpoints: bool = False
    upload_gguf: bool = False

    # wandb
    project: str = "cogexp"
    entity: str | None = None
    offline: bool = False  # stay offline although logged in

    # MLflow
    tracking_uri: str | None = None  # None: MLFLOW_TRACKING_URI, or a database in outputs/
    experiment: str = "cogexp"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.tags, list | dict):
            raise ConfigError(
                f"logger.tags={self.tags} must be a list or a mapping, as in logger.tags=[a,b]."
            )
        if not self.project or len(self.project) > 128 or set(self.project) & set("/\\#?%:"):
            raise ConfigError(
                f"logger.project={self.project} must have 1 to 128 characters, "
                "and none of / \\ # ? % :"
            )

    @property
    def tag_values(self) -> dict[str, str]:
        """The tags as a mapping. A bare word has an empty value."""
        if isinstance(self.tags, dict):
            return {str(key): str(value) for key, value in self.tags.items()}
        return {str(tag): "" for tag in self.tags}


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
