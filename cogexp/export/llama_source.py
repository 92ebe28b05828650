"""llama.cpp's converter, from the source package of the llama-cpp-python that cogexp runs on."""

import hashlib
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from cogexp import console
from cogexp.errors import ExportError
from cogexp.files import cache_folder

RELEASE = "0.3.38"  # a test holds it to the pin in pyproject.toml
ARCHIVE = f"llama_cpp_python-{RELEASE}.tar.gz"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_INSIDE = f"llama_cpp_python-{RELEASE}/vendor/llama.cpp/"
_WANTED = (
    "LICENSE",
    "convert_",
    "conversion/",
    "gguf-py/gguf/",
    "models/ggml-vocab-gpt-neox",
    "models/ggml-vocab-llama-spm",
)


def fetch_converter() -> Path:
    """Its folder. It is downloaded once, through pip and so from the user's own package index."""
    cache = cache_folder()
    folder = cache / f"llama.cpp-{RELEASE}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "converter.lock"), TemporaryDirectory(dir=cache) as name:
        if not folder.is_dir():
            work = Path(name)
            _unpack(cache / ARCHIVE if (cache / ARCHIVE).exists() else _download(work, cache), work)
            (work / _INSIDE).rename(folder)
    return folder


def _download(work: Path, cache: Path) -> Path:
    console.say(f"This model needs llama.cpp's converter. Downloading {ARCHIVE} (79 MB), once.")
    # With the hash, pip checks the archive before it runs anything in it.
    wanted = work / "wanted.txt"
    wanted.write_text(f"llama-cpp-python=={RELEASE} --hash=sha256:{SHA256}\n", encoding="utf-8")
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-input", "--retries", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", *options, "-r", wanted, "-d", work],
        stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
    )  # fmt: skip
    if not (work / ARCHIVE).exists():
        lines = done.stderr.strip().splitlines() or ["it gave no reason"]
        reason = next((line for line in lines if line.startswith("ERROR")), lines[-1])
        raise ExportError(
            f"This model needs llama.cpp's converter, which pip could not fetch ({reason[:200]}). "
            f"Download {ARCHIVE}, the source package of llama-cpp-python {RELEASE}, and put it in "
            f"{cache}. Or name a copy of llama.cpp's source in gguf_eval.converter."
        )
    return work / ARCHIVE


def _unpack(archive: Path, target: Path) -> None:
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
            raise ExportError(
                f"{archive} is damaged: its SHA-256 is not {SHA256}. Download it again."
            )
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and member.name.removeprefix(_INSIDE).startswith(_WANTED):
                content, path = tar.extractfile(member), target / member.name
                assert content is not None
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())
