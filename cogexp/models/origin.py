"""Where a model comes from and how it is asked, for its card."""

import re
from pathlib import Path

from cogexp.chat.probe import render, say
from cogexp.config.data import DataConfig
from cogexp.models.build import Blueprint
from cogexp.models.source import locate
from cogexp.results import RESULT_FILE, Origin, read_result


def origin_of(blueprint: Blueprint, cfg: DataConfig, is_chat: bool) -> Origin:
    origin, name = Origin(), blueprint.cfg.name
    if name and blueprint.cfg.is_pretrained:
        source = locate(name, blueprint.cfg.revision, weights=False)
        folder = (source.base or source).folder
        if (folder.parent / RESULT_FILE).exists():  # an earlier run's model
            origin = read_result(folder.parent).origin
        else:
            origin.license = _license_in(folder / "README.md")
            origin.base = None if Path(name).expanduser().exists() else name
    chat = [say("user", "{prompt}")]
    origin.prompt = render(blueprint.tokenizer, chat) if is_chat else None
    return origin


def _license_in(card: Path) -> str | None:
    """A line of the card's front matter."""
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    front = text.split("---")[1] if text.startswith("---") else ""
    found = re.search(r"^license:\s*(?:-\s*)?['\"]?([\w.+-]+)", front, re.MULTILINE)
    return found[1] if found else None
