"""Finding the rows behind a path: a file, folder, glob, saved data set, hub id or bundled name."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from cogexp.core.errors import DataError, first_line, hub_reason
from cogexp.core.store import ENTRY_FOLDER, content_hash, fingerprint
from cogexp.data import bundled
from cogexp.data.read.decoding import TextFile
from cogexp.data.read.formats import (
    SUFFIXES,
    read_rows,
    reading,
    rows_of,
    structured_reader,
    suffix_of,
)
from cogexp.data.read.markup import is_rasa
from cogexp.data.read.rows import MAX_ROW_CHARACTERS, UNLABELLED, Request, Row
from cogexp.data.read.split_names import are_splits, of_split

# Files that describe a folder of data, and the locks that Office leaves beside open files.
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)|~\$", re.I)
_NO_CLASS = re.compile(r"unsup|unlabell?ed", re.I)
_LONGEST_EXAMPLE = 20_000  # bytes; folders of longer files may as well be shelves of books

_MARKS_OF_A_RUN = (".hydra", "multirun.yaml", "comparison.json", "mlflow.db", "model.safetensors")
_OUR_FILES = ("metrics.jsonl", "examples.jsonl", "result.json", "results.csv", "examples.csv")


@dataclass(frozen=True)
class Source:
    """One file, or one split of a data set."""

    path: str  # for messages
    name: str  # for stored rows: the same wherever the file is moved
    rows: Callable[[], Iterator[Row]]
    content_key: Callable[[], str]


def find_sources(path: str, request: Request) -> list[Source]:
    if path == bundled.RTS:
        parts = {"train": bundled.RTS_TRAIN, "validation": bundled.RTS_HELD_OUT}
        split = _one_split(list(parts), replace(request, notes=[]), path)
        return [_file(parts[split], f"{path}/{parts[split].name}", request)]
    local = Path(path).expanduser()
    if local.is_dir():
        if _is_saved_dataset(local):
            return [_saved(local, request)]
        names = _visible_files(local)
        return _classes(local, names, request) or _files(local, names, request)
    if local.is_file():
        return [_file(local, local.name, request)]
    if local.exists():
        raise DataError(f"{path} is a pipe or a device, which cannot be read twice. Save it first.")
    if re.search(r"[*?\[]", path):
        matches = sorted(map(Path, glob.glob(str(local), recursive=True)))  # noqa: PTH207
        if files := [
            match
            for match in matches
            if match.is_file() and not _is_ours(match, _fixed_part(local))
        ]:
            return [_file(file, file.name, request) for file in files]
        raise DataError(f"No file matches {path}. Check the pattern.")
    if _could_be_hub_id(path):
        return [_from_hub(path, request)]
    raise DataError(f"{path}: no such file or folder. {_nearest(local)}")


def _file(file: Path, name: str, request: Request) -> Source:
    def content_key() -> str:
        try:
            return content_hash(file)
        except OSError as error:
            raise DataError(f"{file} cannot be read: {error.strerror}.") from error

    return Source(str(file), name, partial(read_rows, file, request), content_key)


def _visible_files(folder: Path) -> list[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(
        name.as_posix()
        for name in names
        if not any(part.startswith((".", "__MACOSX")) for part in name.parts)
        if not _is_ours(folder / name, folder)
    )


def _is_ours(file: Path, root: Path) -> bool:
    """Whether a run, a sweep or the store wrote it, as when outputs/ lies among the data."""
    if file.name in _OUR_FILES and _holds_a_run(file.parent):
        return True
    inner = [folder for folder in file.parents if folder != root and folder.is_relative_to(root)]
    return any(_holds_a_run(folder) or ENTRY_FOLDER.fullmatch(folder.stem) for folder in inner) or (
        bool(inner) and file.suffix == ".lock" and ENTRY_FOLDER.fullmatch(file.stem) is not None
    )


def _holds_a_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _MARKS_OF_A_RUN)


def _fixed_part(pattern: Path) -> Path:
    return Path(*takewhile(lambda part: not re.search(r"[*?\[]", part), pattern.parts))


def _files(folder: Path, names: Sequence[str], request: Request) -> list[Source]:
    data = [
        name
        for name in names
        if suffix_of(Path(name)) in SUFFIXES or _is_nlu(folder / name, request)
        if not _NOT_DATA.match(Path(name).name)
    ]
    if not request.cfg.columns.get("text") and any(name.endswith(".ann") for name in names):
        raise DataError(
            f"{folder} has brat's .ann files, which are not read. Export them as CoNLL or JSON "
            "Lines, or pass +data.columns.text=text to read the texts alone."
        )
    if not data:
        raise DataError(f"{folder} holds no data files. These are read: {' '.join(SUFFIXES)}.")
    _note_left_out(set(names) - set(data), request)
    each = replace(request, split_is_required=False)
    return [_file(folder / name, name, each) for name in of_split(data, request)]


def _is_nlu(file: Path, request: Request) -> bool:
    """Of a Rasa project's YAML files, the stories, rules and settings hold no examples."""
    return suffix_of(file) in (".yml", ".yaml") and is_rasa(TextFile.detect(file, request).head)


def _classes(folder: Path, names: Sequence[str], request: Request) -> list[Source]:
    """A folder for each class with a file for each text, or such a tree for each split."""
    names = [name for name in names if not _NOT_DATA.match(Path(name).name)]
    texts = [Path(x) for x in names if re.fullmatch(r"\.(txt|text|eml|\d+)|", suffix_of(Path(x)))]
    has_other_data = any(suffix_of(Path(x)) in set(SUFFIXES) - {".txt", ".text"} for x in names)
    tops = {path.parts[0] for path in texts if path.parent.name}
    skipped = int(are_splits(tops))
    inside = [path for path in texts if len(path.parts) > 1 + skipped]
    labels = {path: "/".join(path.parts[skipped:-1]) for path in inside}
    is_tree = len(set(labels.values())) > 1 and 2 * len(inside) > len(names) and not has_other_data
    if not is_tree or request.cfg.columns.get("text") or are_splits(x.stem for x in inside):
        return []
    first = TextFile.detect(folder / inside[0], request)
    if first.head.strip() and structured_reader(first, request):
        return []
    size = sum((folder / path).stat().st_size for path in inside) / len(inside)
    if size > _LONGEST_EXAMPLE and not request.cfg.columns.get("output"):
        raise DataError(
            f"{folder} has long texts in folders such as {labels[inside[0]]}. Pass "
            "+data.columns.output=label if each folder is a class, or +data.columns.text=text "
            "for plain text."
        )
    _note_left_out(set(names) - {path.as_posix() for path in inside}, request)
    request.notes.append("To read the files as plain text instead, pass +data.columns.text=text")
    if skipped:
        chosen = of_split(sorted(tops), request)
        inside = [path for path in inside if path.parts[0] in chosen]

    def rows() -> Iterator[Row]:
        for path in inside:
            with reading(folder / path), TextFile.detect(folder / path, request).open() as file:
                text = file.read(MAX_ROW_CHARACTERS + 1).strip()
            cells = {"file": path.as_posix(), "text": text, "label": labels[path]}
            why = UNLABELLED if _NO_CLASS.fullmatch(labels[path]) else ""
            yield Row(path.as_posix(), cells, left_out=why, tool="a folder for each class")

    def content_key() -> str:
        files = (_file(folder / path, path.as_posix(), request) for path in inside)
        return fingerprint([[file.name, file.content_key()] for file in files])

    return [Source(str(folder), folder.absolute().name, rows, content_key)]


def _note_left_out(names: set[str], request: Request) -> None:
    if others := sorted(names):
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        request.notes.append(f"Not data, so left out: {', '.join(others[:3])}{more}.")


def _one_split(names: Sequence[str], request: Request, owner: str) -> str:
    chosen = of_split(names, replace(request, notes=[]))
    if request.split in names:
        return request.split
    if len(chosen) != 1:
        raise DataError(
            f"{owner} has the splits {', '.join(names)}. Name one with data.split, or with "
            "data.eval_split for the held-out data."
        )
    return chosen[0]


def _dataset(loaded: Any, path: str, name: str, request: Request) -> Source:
    if isinstance(loaded, dict):
        split = _one_split(list(loaded), request, path)
        loaded, path, name = loaded[split], f"{path} [{split}]", f"{name} [{split}]"
    rows = loaded.with_format(None)

    def content_key() -> str:
        return "".join(content_hash(Path(file["filename"])) for file in loaded.cache_files)

    return Source(path, name, partial(rows_of, rows, loaded.features.to_dict()), content_key)


def _is_saved_dataset(folder: Path) -> bool:
    marks = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    return any(all((folder / name).exists() for name in names) for names in marks)


def _saved(folder: Path, request: Request) -> Source:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise DataError(
            f"{folder} is not a whole save_to_disk folder ({first_line(error)}). Save it again."
        ) from error
    return _dataset(loaded, str(folder), folder.absolute().name, request)


def _could_be_hub_id(path: str) -> bool:
    return (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) is not None
        and suffix_of(Path(path)) not in SUFFIXES
        and not Path(path).parent.is_dir()
    )


def _from_hub(name: str, request: Request) -> Source:
    import datasets

    try:
        loaded = datasets.load_dataset(name, request.subset, keep_in_memory=False)
    except Exception as error:  # from the network, the hub, and every reader in the library
        if isinstance(error, ValueError) and re.search("Config name|BuilderConfig", str(error)):
            choices = " ".join(str(error).splitlines()[:2])
            raise DataError(f"{name}: choose a subset with data.subset. {choices}") from error
        raise DataError(
            f"{name} is not a file or folder, and the Hugging Face Hub did not provide it "
            f"({hub_reason(error)}). Check the name and the network; for a private data "
            "set, run `hf auth login`."
        ) from error
    return _dataset(loaded, name, name, request)


def _nearest(missing: Path) -> str:
    names = [path.name for path in missing.parent.glob("*")] if missing.parent.is_dir() else []
    if near := get_close_matches(missing.name, names, n=1, cutoff=0.7):
        return f"Did you mean {missing.with_name(near[0])}?"
    return "Check the path." if missing.is_absolute() else f"Paths start from {Path.cwd()}."
