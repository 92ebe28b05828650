"""What annotation tools export, as rows with a text and its labels or spans.

Each function knows one tool by a file's first rows, and says how its rows are to be read.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from cogexp.data.read.markup import TAG
from cogexp.data.read.rows import (
    CLASS_NAMES,
    UNLABELLED,
    BadRow,
    Request,
    Row,
    as_text,
    first_of,
    is_blank,
    simplify,
)
from cogexp.data.records.annotations import Marks, parsed
from cogexp.data.records.columns import names_an_answer

Cells = Mapping[str, Any]
Convert = Callable[[Iterable[Row]], Iterable[Row]]

_SKIPPED = "as rejected, ignored or skipped"
_ANSWERS = ("intent", "intentName", "cats", "label", "labels", "entities", "entityLabels", "ents")
_KEYS = {
    key.lower(): key
    for key in (
        *_ANSWERS,
        *("id", "text", "data", "annotations", "result", "value", "choices", "from_name"),
        *("to_name", "was_cancelled", "Comments", "answer", "accept", "options", "spans", "start"),
        *("end", "_input_hash", "_view_id", "utt", "annot_utt", "messages", "message", "content"),
        *("request", "response", "status", "finish_reason", "body"),
    )
}
_MASSIVE_SLOT = re.compile(r"\[([^\]:]+?) : ([^\]]+)\]")
_WITHOUT_SPACES = re.compile(r"[\u3000-\u9fff\uff00-\uffef]{2}")


@dataclass(frozen=True)
class Export:
    name: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)  # the rest are found as in any table
    convert: Convert = iter
    is_annotated: bool = True  # its output column holds labels or spans
    may_be_unlabelled: bool = False  # it lists rows that nobody saw, with no labels


def each(convert: Callable[[Cells], tuple[Cells, str]]) -> Convert:
    """`convert` gives a row's new cells, and why it is left out, if it is."""

    def converted(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            try:
                if isinstance(row.cells, BadRow):
                    raise row.cells
                cells, why = convert(row.cells)
                yield Row(row.where, cells, False, row.written or row.cells, why or row.left_out)
            except BadRow as error:
                yield Row(row.where, error)
            except (
                AttributeError,
                TypeError,
                KeyError,
                ValueError,
            ):  # of a row that is unlike the first
                yield Row(row.where, BadRow("the row is not laid out as the tool writes it"))

    return converted


def respelled(value: Any) -> Any:
    """With the keys that the tools use in the letter case that they use."""
    if isinstance(value, dict):
        return {_KEYS.get(key.lower(), key): respelled(item) for key, item in value.items()}
    return [respelled(item) for item in value] if isinstance(value, list) else value


def annotated(first: Sequence[Cells], tool: str, request: Request) -> Export | None:
    """`tool` is set where the file's own layout has shown it."""
    prodigy = partial(_prodigy, request=request)
    finds = (prodigy, _label_studio, _label_studio_min, _doccano, _massive, _tagged_tokens, _spacy)
    for find in (*finds, _token_rows):
        if export := find(first):
            return replace(export, name=tool or export.name)
    if not tool:
        return None
    return Export(tool, {} if tool == CLASS_NAMES else _usual_columns(first, "text"))


def _usual_columns(first: Sequence[Cells], text: str) -> dict[str, str]:
    answers = [name for name in _ANSWERS if any(name in cells for cells in first)]
    return {"instruction": text, "output": "+".join(answers)} if answers else {}


def _label_studio(first: Sequence[Cells]) -> Export | None:
    if not (tasks := [task for cells in first[:3] if (task := _task_of(cells))]):
        return None

    def convert(cells: Cells) -> tuple[Cells, str]:
        data, listed = _task_of(cells) or (cells["data"], [])
        standing = [annotation for annotation in listed if _stands(annotation)]
        standing.sort(key=lambda x: (bool(x.get("ground_truth")), x.get("updated_at") or ""))
        marks = Marks(is_blank=not standing)
        for result in standing[-1].get("result") or () if standing else ():
            text = data.get(result.get("to_name")) or max(map(str, data.values()), key=len)
            # A relation between two spans has no value.
            marks.add(result.get("from_name", "label"), result.get("value"), str(text))
        why = "" if standing else _SKIPPED if listed else UNLABELLED
        return {**data, "data": data, "annotations": marks}, why

    columns = {"output": "annotations", "rejected": ""}
    shown = [name for name, x in tasks[0][0].items() if isinstance(x, str) and " " in x.strip()]
    if any(map(names_an_answer, shown)):  # a reply that was to be judged
        columns["instruction"] = "+".join(shown)
    return Export("Label Studio", columns, each(convert), may_be_unlabelled=True)


def _task_of(cells: Cells) -> tuple[Cells, list[Any]] | None:
    """A task's data and annotations. Cloud storage has each annotation with its task inside."""
    if isinstance(cells.get("task"), dict) and "result" in cells:
        cells = {**cells["task"], "annotations": [cells]}
    data, listed = cells.get("data"), first_of(cells, "annotations", "completions")
    return (data, listed) if isinstance(data, dict) and isinstance(listed, list) else None


def _stands(annotation: Cells) -> bool:
    reviews = sorted(annotation.get("reviews") or (), key=lambda x: x.get("created_at") or "")
    is_rejected = annotation.get("last_action") in ("rejected", "skipped") or (
        reviews and reviews[-1].get("accepted") is False
    )
    return not (annotation.get("was_cancelled") or annotation.get("skipped") or is_rejected)


def _label_studio_min(first: Sequence[Cells]) -> Export | None:
    """JSON-MIN and CSV, which have a column for each control among those of the data."""
    names = {simplify(name): name for cells in first for name in cells}
    if not {"annotation_id", "annotator"} <= names.keys():
        return None

    def convert(cells: Cells) -> tuple[Cells, str]:
        if str(cells.get(names.get("was_cancelled", ""))).lower() in ("true", "1"):
            return cells, _SKIPPED
        return cells, UNLABELLED if is_blank(cells.get(names["annotation_id"])) else ""

    return Export("Label Studio", convert=each(convert), may_be_unlabelled=True)


def _doccano(first: Sequence[Cells]) -> Export | None:
    cells = first[0]
    text = "text" if "text" in cells else "data"  # as it was called before version 1.7
    columns = _usual_columns(first, text)
    is_early = cells.keys() == {"id", text, "label"} and isinstance(cells["label"], list)
    has_comments = isinstance(parsed(cells.get("Comments")), list)
    if isinstance(cells.get(text), str) and columns and (has_comments or is_early):
        return Export("doccano", columns, may_be_unlabelled=True)
    return None


def _spacy(first: Sequence[Cells]) -> Export | None:
    cells = first[0]
    if "text" in cells and (isinstance(cells.get("cats"), dict) or "ents" in cells):
        return Export("spaCy", _usual_columns(first, "text"))
    return None


def _massive(first: Sequence[Cells]) -> Export | None:
    """`annot_utt` is the request again with its slots marked, and must not be asked."""
    if not {"utt", "annot_utt", "intent"} <= {name for cells in first for name in cells}:
        return None

    def convert(cells: Cells) -> tuple[Cells, str]:
        found = _MASSIVE_SLOT.findall(cells.get("annot_utt") or "")
        return {**cells, "slots": [{"label": name, "text": text} for name, text in found]}, ""

    name = "MASSIVE (+data.columns.output=intent+slots answers with its slots too)"
    return Export(name, {"instruction": "utt", "output": "intent"}, each(convert))


def _prodigy(first: Sequence[Cells], request: Request) -> Export | None:
    keys = {key for cells in first for key in cells}
    is_hashed = bool(keys & {"_input_hash", "_task_hash", "_view_id"})
    is_annotated = "text" in keys and keys & {"label", "spans", "accept"}
    are_verdicts = all(_verdict(cells) in ("accept", "reject", "ignore") for cells in first[:5])
    if not (are_verdicts and (is_hashed or is_annotated)):
        return None
    if request.cfg.columns.get("output") == "answer":
        return None
    # Beside a label to be judged, spans are only the words that a pattern matched.
    is_binary = (
        "label" in keys
        and "accept" not in keys
        and not any("manual" in str(cells.get("_view_id")) for cells in first)
    )
    found = ["label"] if is_binary else [name for name in ("accept", "spans") if name in keys]

    def convert(cells: Cells) -> tuple[Cells, str]:
        verdict, new = _verdict(cells), {k: v for k, v in cells.items() if k != "answer"}
        if is_binary:
            new["label"] = {cells["label"]: int(verdict == "accept")}
            return new, "" if verdict in ("accept", "reject") else _SKIPPED
        options = {x["id"]: x.get("text", x["id"]) for x in parsed(cells.get("options")) or ()}
        chosen = parsed(cells.get("accept")) or ()
        new["accept"] = [x if isinstance(x, str) else options.get(x, x) for x in chosen]
        return new | {"spans": cells.get("spans") or []}, "" if verdict == "accept" else _SKIPPED

    columns = {"instruction": "text", "output": "+".join(found)} if found else {}
    if is_binary and not request.is_for_prediction:
        return Export("Prodigy", columns, lambda rows: _merged_verdicts(each(convert)(rows)))
    return Export("Prodigy", columns, each(convert))


def _verdict(cells: Cells) -> str:
    return str(cells.get("answer")).lower()


def _merged_verdicts(rows: Iterable[Row]) -> Iterator[Row]:
    """Prodigy asks about a text once for each label. The last verdict on each holds."""
    texts: dict[str, tuple[Row, dict[str, int]]] = {}
    for row in rows:
        if isinstance(row.cells, BadRow) or row.left_out:
            yield row
        else:
            texts.setdefault(as_text(row.cells.get("text")), (row, {}))[1].update(
                row.cells["label"]
            )
    labels = {label for _, verdicts in texts.values() for label in verdicts}
    for row, verdicts in texts.values():
        assert not isinstance(row.cells, BadRow)
        # That a text lacks one label says nothing of those that nobody asked about.
        is_known = any(verdicts.values()) or verdicts.keys() == labels
        had = [label for label, verdict in verdicts.items() if verdict] if is_known else None
        yield replace(
            row, cells={**row.cells, "label": had}, left_out="" if is_known else UNLABELLED
        )


def _tagged_tokens(first: Sequence[Cells]) -> Export | None:
    names = list(first[0])
    wordy = ("tokens", "words", "seq_in", "sentence", "text", "query", "utterance")
    for words in (name for word in wordy for name in names if simplify(name) == word):
        tagged = [x for x in names if x != words and _are_tags(first[:20], words, x)]
        if tagged:
            break
    else:
        return None
    tags = max(reversed(tagged), key=lambda name: "ner" in name.lower())
    intents = [name for name in names if simplify(name) in ("intent", "label") and name != tags]
    return _tagged_export(words, tags, intents)


def _tagged_export(words: str, tags: str, intents: list[str]) -> Export:
    def convert(cells: Cells) -> tuple[Cells, str]:
        tokens = [as_text(token) for token in _listed(cells[words])]
        return {**cells, "text": _joined(tokens), tags: _spans(tokens, _listed(cells[tags]))}, ""

    columns = {"instruction": "text", "output": "+".join([*intents, tags])}
    return Export("tokens with tags", columns, each(convert))


def _token_rows(first: Sequence[Cells]) -> Export | None:
    """A table with a row for each token, and a column that says where a sentence starts."""

    def named(pattern: str) -> str:
        return next((name for name in first[0] if re.fullmatch(pattern, simplify(name))), "")

    sentence = named(r"sent(ence)?(_(id|idx|no|num|number))?")
    word, tag = named(r"(word|token)s?"), named(r"(ner_)?(tag|label)s?|ner")
    if not (sentence and word and all(TAG.fullmatch(str(cells.get(tag))) for cells in first[:20])):
        return None
    current = None

    def sentence_of(row: Row) -> Any:
        nonlocal current
        if isinstance(row.cells, BadRow):
            return row
        current = current if is_blank(row.cells.get(sentence)) else row.cells[sentence]
        return current

    def sentences(rows: Iterable[Row]) -> Iterator[Row]:
        for _, group in groupby(rows, sentence_of):
            listed = list(group)
            if sound := [row.cells for row in listed if not isinstance(row.cells, BadRow)]:
                cells = {
                    "tokens": [x.get(word) for x in sound],
                    "tags": [x.get(tag) for x in sound],
                }
                listed[0] = Row(listed[0].where, cells)
            yield listed[0]

    export = _tagged_export("tokens", "tags", [])
    return replace(export, convert=lambda rows: export.convert(sentences(rows)))


def _listed(value: Any) -> list[Any]:
    value = parsed(value)
    return value.split() if isinstance(value, str) else value if isinstance(value, list) else []


def _are_tags(rows: Sequence[Cells], words: str, name: str) -> bool:
    pairs = [(_listed(cells.get(words)), _listed(cells.get(name))) for cells in rows]
    tags = [tag for _, listed in pairs for tag in listed]
    if len(tags) <= len(rows) or 2 * sum(len(x) == len(y) for x, y in pairs) <= len(rows):
        return False
    is_named = simplify(name) in ("tags", "ner_tags", "labels") and simplify(words) == "tokens"
    return is_named or "O" in tags or all(TAG.fullmatch(str(tag)) for tag in tags)


def _spans(tokens: list[str], tags: list[Any]) -> list[dict[str, Any]]:
    """From IOB1, IOB2, BIOES and BILOU, or from bare names, of which a run is one span."""
    if len(tokens) != len(tags):
        raise BadRow(f"there are {len(tokens)} tokens and {len(tags)} tags")
    runs: list[tuple[str, list[str]]] = []
    running = None
    for token, tag in zip(tokens, tags, strict=True):
        if not isinstance(tag, str) or tag.isdigit():
            raise BadRow("the tags are numbers without names", "Write them as O, B-city and I-city")
        if tag in ("O", "o", "_", ""):
            running = None
            continue
        place, name = (tag[0].upper(), tag[2:]) if TAG.fullmatch(tag) else ("I", tag)
        if place in "BSU" or name != running:
            runs.append((name, []))
        runs[-1][1].append(token)
        running = name if place in "BI" else None
    return [{"label": name, "text": _joined(words)} for name, words in runs]


def _joined(tokens: list[str]) -> str:
    rest = (y if _WITHOUT_SPACES.match(x[-1:] + y[:1]) else f" {y}" for x, y in pairwise(tokens))
    return "".join([*tokens[:1], *rest])
