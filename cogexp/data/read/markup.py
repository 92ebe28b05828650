"""Text files that carry their labels as markup: fastText, CoNLL, Rasa and LUIS."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import yaml

from cogexp.core.errors import DataError, first_line
from cogexp.data.read.decoding import TextFile
from cogexp.data.read.rows import BadRow, Row, parse_json

TAG = re.compile(r"O|[BIESLU][-_]\S+", re.I)
_FASTTEXT = re.compile(r"__label__([^\s,;|]+)[\s,;|]*", re.I)
_RASA = re.compile(r"^nlu *:", re.I | re.M)
_RASA_HEADING = re.compile(r"^## *intent *: *(.+)", re.I | re.M)
_LUIS_HEADING = re.compile(r"#+ *([^\s?#].*)")
_RASA_ENTITY = re.compile(r"\[([^\]]+)\](?:\(([^:)]+)(?::[^)]+)?\)|(\{[^}]+\}|\[\s*\{.*?\}\s*\]))")
_LUIS_ENTITY = re.compile(r"\{@? *([^{}=]+?) *= *([^{}]*)\}")
_COMMENT = re.compile(r"# +(\w+) *[=:] *(.*)|#[ \w].* .*|-DOCSTART-.*", re.I)

_LINES_LOOKED_AT, _MOST = 300, 0.9
_INLINE = re.compile(r"\[[^][]+\](\(\w+\)|\{\")|\[\w+ : [^][]+\]|<(\w+)>[^<]+</\2>|\w/[BI]-\w+")
# Where a label may stand on a line of text.
_EDGES = [
    re.compile(pattern)
    for pattern in (
        r'^[\[(<"]?(\w[\w ./&-]{0,39}?)(?:"?[,;|:\])>]| - ) *\S',
        r'(?:[,;|:@#\[(]| - ) *"?([\w-][\w /&-]{0,39})["\])]?$',
        r"^(-?\d|\w+_\w+) ",
        r" (-?\d|\w+_\w+)$",
    )
]


def first_lines(head: str) -> list[str]:
    lines = head.split("\n", 4 * _LINES_LOOKED_AT)[: 4 * _LINES_LOOKED_AT]
    return [line.strip() for line in lines if line.strip()][:_LINES_LOOKED_AT]


def is_rasa(head: str) -> bool:
    return _RASA.search(head) is not None and "examples" in head.lower()


def reader_of(file: TextFile, suffix: str) -> Callable[[TextFile], Iterator[Row]] | None:
    lines = first_lines(file.head)
    if _FASTTEXT.search(lines[0]) and 2 * sum(bool(_FASTTEXT.search(x)) for x in lines) > len(
        lines
    ):
        return _read_fasttext
    if is_rasa(file.head) and (suffix in (".yml", ".yaml") or _RASA.search("\n".join(lines[:3]))):
        return _read_rasa
    if _RASA_HEADING.search("\n".join(lines[:3])):
        return partial(_read_lists, heading=_RASA_HEADING, read=_rasa_example, tool="Rasa")
    if suffix == ".lu":
        return partial(_read_lists, heading=_LUIS_HEADING, read=_luis_example, tool="LUIS")
    for separator in ("\t", None, ",", ";", "|"):
        for tag_at in (-1, 0):
            if _is_conll(lines, "\n\n" in file.head.strip(), separator, tag_at):
                return partial(_read_conll, separator=separator, tag_at=tag_at)
    return None


def structure_in(head: str, suffix: str) -> str | None:
    """What shows that a text is data of some other kind, and not prose."""
    if suffix in (".yml", ".yaml"):
        return "is YAML, but not Rasa's NLU data"
    if suffix == ".xml" or re.match(r"\s*<\?xml", head):
        return "is XML"
    if suffix in (".md", ".markdown", ".rst"):
        return None
    lines = [line for line in first_lines(head) if not line.startswith(("#", "%"))]
    if lines and lines[0].lower().startswith("@relation"):
        return "is an ARFF file"
    tabs = Counter(line.count("\t") for line in lines)
    if any(count and seen >= max(2, _MOST * len(lines)) for count, seen in tabs.items()):
        return "has columns between tabs, but no header"
    marked = [match[0] for line in lines if (match := _INLINE.search(line[:2000]))]
    if marked and 2 * len(marked) > len(lines):
        return f"has marked words on most lines, such as {marked[0][:40]!r}"
    for edge in _EDGES:
        found = Counter(match[1] for line in lines if (match := edge.search(line[:2000])))
        if found.total() >= _MOST * len(lines) and 2 <= len(found) <= 0.7 * found.total():
            return f"has what may be a label on each line, such as {next(iter(found))!r}"
    return None


def _numbered(file: TextFile) -> Iterator[tuple[str, str]]:
    with file.open() as stream:
        yield from ((f"line {number}", line.strip()) for number, line in enumerate(stream, 1))


def _read_fasttext(file: TextFile) -> Iterator[Row]:
    for where, line in _numbered(file):
        text = _FASTTEXT.sub("", line).strip().rstrip(",;|")
        yield Row(where, {"text": text, "labels": _FASTTEXT.findall(line) or None}, tool="fastText")


def _is_conll(lines: list[str], has_gaps: bool, separator: str | None, tag_at: int) -> bool:
    rows = [line.split(separator) for line in lines if not _COMMENT.fullmatch(line)]
    tags = [x[tag_at].strip() for x in rows if len(x) > 1 and len(x[~tag_at].split()) <= 1]
    tagged = [tag for tag in tags if TAG.fullmatch(tag)]
    is_even = max(Counter(map(len, rows)).values(), default=0) >= _MOST * len(rows)
    is_all_tags = len(tagged) == len(rows) and any(len(tag) > 1 for tag in tagged)
    # Tags may lack their B- and I-, but then many are O, and blank lines part the sentences.
    has_sentences = has_gaps and sum(tag in "Oo" for tag in tagged) > len(rows) / 4
    return is_even and len(tags) >= _MOST * len(rows) and (is_all_tags or has_sentences)


def _read_conll(file: TextFile, separator: str | None, tag_at: int) -> Iterator[Row]:
    start, intent, is_first = "", {}, True
    rows: list[list[str]] = []
    for where, line in chain(_numbered(file), [("", "")]):
        fields = [field.strip() for field in line.split(separator)]
        if (comment := _COMMENT.fullmatch(line)) and (
            line[0] == "-" or comment[1] or not TAG.fullmatch(fields[tag_at])
        ):
            if (comment[1] or "").lower() in ("intent", "label"):
                intent = {"intent": comment[2]}
        elif line.strip(separator):
            is_header = is_first and re.fullmatch(
                r"(ner_?)?(tag|label)s?|ner", fields[tag_at], re.I
            )
            if not is_header:
                start, is_first = start or where, False
                rows.append(fields)
        elif rows:
            yield Row(start, _sentence(rows, separator, tag_at, intent), tool="CoNLL")
            start, intent, rows = "", {}, []


def _sentence(
    rows: list[list[str]], separator: str | None, tag_at: int, intent: dict[str, str]
) -> dict[str, Any] | BadRow:
    if lone := next((fields for fields in rows if len(fields) < 2), None):
        return BadRow(f"in this sentence, {lone[0][:40]!r} has no tag", "Add it")
    is_numbered = all(len(x) > 2 and x[0] == str(number) for number, x in enumerate(rows, 1))
    token_at = 1 if is_numbered or tag_at == 0 else 0
    tokens = [x[token_at] if x[token_at].strip('"') or len(x) < 3 else separator for x in rows]
    return {"tokens": tokens, "tags": [fields[tag_at] for fields in rows], **intent}


def _read_rasa(file: TextFile) -> Iterator[Row]:
    try:
        with file.open() as stream:
            whole = yaml.load(stream, yaml.BaseLoader)  # under which an intent "yes" stays text
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or first_line(error)
        raise DataError(f"{file.path}{place}: this is not valid YAML ({cause}).") from error
    for block in map(_lowered, _lowered(whole).get("nlu") or ()):
        intent, examples = block.get("intent"), block.get("examples") or []
        if isinstance(examples, str):
            examples = [line for line in examples.split("\n") if line.strip()]
            examples = [re.sub(r"^\s*-", "", line) for line in examples]
        for number, example in enumerate(examples if intent else (), 1):  # not synonyms or regexes
            text = str(_lowered(example).get("text", example)).strip()
            yield _example(f"{intent}, example {number}", intent, text, _rasa_example, "Rasa")


def _lowered(value: Any) -> dict[str, Any]:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


Example = Callable[[str], tuple[str, Iterable[dict[str, Any]]] | None]


def _read_lists(
    file: TextFile, heading: re.Pattern[str], read: Example, tool: str
) -> Iterator[Row]:
    """A heading for each intent, with a list of examples below it."""
    intent = None
    for where, line in _numbered(file):
        if line.startswith(("#", "@", "$")):
            intent = match[1].strip() if (match := heading.match(line)) else None
        elif intent and line.startswith(("-", "*", "+")):
            yield _example(where, intent, line[1:].strip(), read, tool)


def _example(where: str, intent: Any, marked: str, read: Example, tool: str) -> Row:
    try:
        found = read(marked)
    except BadRow as error:
        return Row(where, error)
    text, entities = found or (marked, ())
    cells = {"text": text, "intent": intent, "entities": list(entities)}
    return Row(where, cells, tool=tool, left_out="" if found else "as a pattern, not an example")


def _rasa_example(marked: str) -> tuple[str, list[dict[str, Any]]]:
    entities = []
    for text, name, details in _RASA_ENTITY.findall(marked):
        listed = parse_json(details) if details else {"entity": name}
        for each in listed if isinstance(listed, list) else [listed]:
            entities.append(_lowered(each) | {"text": text})
    return _RASA_ENTITY.sub(r"\1", marked), entities


def _luis_example(marked: str) -> tuple[str, list[dict[str, Any]]] | None:
    entities = []
    while match := _LUIS_ENTITY.search(marked):  # from the inside out, where they are nested
        entities.append({"entity": match[1], "text": match[2]})
        marked = marked[: match.start()] + match[2] + marked[match.end() :]
    return None if "{" in marked else (marked, entities)
