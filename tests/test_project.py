"""The package as users get it, and the manual against the product."""

import re
import subprocess
import sys
import zipfile

import pytest

from cogexp.cli import TOOLS
from cogexp.core.config.experiment import defaults
from cogexp.core.config.training import SHIPPED_ARGUMENTS
from cogexp.launch.overrides import all_keys
from cogexp.models.families import FAMILIES
from tests.conftest import ROOT
from tests.releases.surface import flags

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    for path in (ROOT / "cogexp").rglob("*.*"):
        assert path.suffix == ".pyc" or (tmp_path / path.relative_to(ROOT)).exists()
    # The working folder comes first on the module path, so this is the wheel's copy.
    command = [sys.executable, "-m", "cogexp.train", "+experiment=lora", "--info", "searchpath"]
    assert str(tmp_path / "cogexp" / "conf") in subprocess.check_output(
        command, cwd=tmp_path, text=True
    )
    command[-2:] = "--cfg", "job"
    assert "lora_rank: 16" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_every_key_is_in_the_manual():
    assert [key for key in all_keys(defaults()) if f"`{key}`" not in MANUAL] == []


def test_every_option_is_in_the_manual():
    named = set(re.findall(r"(?:--|(?<=`)-)[a-z][a-z-]*", MANUAL))
    assert {flag for own in flags().values() for flag in own} - named == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page):
    text, keys = page.read_text(encoding="utf-8"), all_keys(defaults())
    keys += [f"optimizer.{name}" for names in SHIPPED_ARGUMENTS.values() for name in names]
    groups = "|".join(name for name, value in defaults().items() if isinstance(value, dict))
    for key in re.findall(rf"(?<![\w./+-])((?:{groups})\.[a-z_.0-9]*[a-z_0-9])=", text):
        assert key in keys
    folders = "|".join(path.name for path in (ROOT / "conf").iterdir() if path.is_dir())
    for group, choice in re.findall(rf"[ `]\+?({folders})=([a-z][\w.-]*\w)(?=[ `\n])", text):
        assert (ROOT / "conf" / group / f"{choice}.yaml").exists() or choice == "mine"
    for tool, rest in re.findall(r"(?:`|^ {4}|/)cogexp ([a-z]+)([^`\n]*)", text, re.MULTILINE):
        assert tool in TOOLS
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= set(flags()[tool])
    for script in re.findall(r"scripts/[\w.-]*\w", text):
        assert (ROOT / script).exists()
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()


def test_the_table_of_models_is_made_from_the_families():
    rows = "\n".join(
        f"| `{name}` | {family.title} | cogexp | yes | yes | {family.tried or 'no'} |"
        for name, family in FAMILIES.items()
    )
    assert f"---|\n{rows}\n| any other |" in MANUAL, rows


def test_the_gpu_check_passes_at_a_small_size():
    command = [sys.executable, ROOT / "scripts" / "gpu_check.py", "--small"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      tuner" in done.stdout and "Trainer" in done.stdout
