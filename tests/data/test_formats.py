import csv
import datetime
import gzip
import io
import json

import openpyxl
import pytest

from cogexp.data.read.rows import MAX_DEPTH, MAX_ROW_CHARACTERS
from cogexp.data.read.workbooks import as_shown
from tests.data.samples import chat, read, refusal

HEADER = ("question", "answer")
ROWS = [
    ("Agent, please?", "007"),
    ("Version; exactly", "1.10"),
    ('Say "café"', "Ça va – très bien"),
    ("Steps", "One\nTwo"),
    ("Code", "    return 1"),
    ("Region", "NA"),
    ("Nothing", "null"),
    ("Day", "01/02/2024"),
]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
EXPECTED = [chat(*row) for row in ROWS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


TEXTS = {
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "a.tsv": table(delimiter="\t"),
    "table.txt": table(delimiter="\t"),
    "title.csv": table([["Questions"], ["Exported", "today"], [], HEADER, *ROWS]),
    "header.CSV": table([(" QUESTION ", "Answer:"), *ROWS]),
    "blanks.csv": table([HEADER, [], *ROWS[:2], ["", ""], ["  "], *ROWS[2:], ["", ""]]),
    "joined.csv": table([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "trailing.csv": table([(*row, "") for row in (HEADER, *ROWS)]),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "fenced.csv": f"```csv\n{table()}```\n",
    "a.jsonl": JSON_LINES,
    "lines.json": JSON_LINES + "\n\n",
    "lines.txt": JSON_LINES,
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(OBJECTS),
    "rows.json": "[\n" + JSON_LINES.replace("}\n", "},\n") + "]",
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "splits.json": json.dumps({"train": OBJECTS, "test": OBJECTS[:1]}),
    "by_id.json": json.dumps({f"q{index}": row for index, row in enumerate(OBJECTS)}),
    "lists.json": json.dumps({name: [row[name] for row in OBJECTS] for name in HEADER}),
    "pandas.json": json.dumps({n: dict(enumerate(row[n] for row in OBJECTS)) for n in HEADER}),
    "split.json": json.dumps({"columns": HEADER, "data": ROWS}),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "decomposed": lambda text: text.replace("é", "e\u0301").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_gives_the_text_that_was_typed(name, save):
    for saving, to_bytes in SAVINGS.items():
        path = save(name + (".gz" if saving == "gzip" else ""), to_bytes(TEXTS[name]))
        assert read(path) == EXPECTED, saving


def test_a_tsv_without_quoting_keeps_its_quotes(save):
    path = save("a.tsv", 'question\tanswer\n"Hi" means?\t"Hello"\n')
    assert read(path) == [chat('"Hi" means?', '"Hello"')]


def test_a_markdown_tables_rule_is_no_row(save):
    assert read(save("a.txt", "| question | answer |\n|---|:--|\n| a | b |\n")) == [chat("a", "b")]


def test_in_one_column_a_comma_is_text(save):
    path = save("a.csv", 'text\nOne, two\n"Three, four"\n')
    assert read(path) == [{"text": "One, two"}, {"text": "Three, four"}]


def test_a_cell_that_says_text_is_no_header(save):
    assert "Frage, Antwort" in refusal(save("a.csv", "Frage,Antwort\nWas?,Text\nWer?,Ich\n"))


def test_another_code_page_is_refused_until_it_is_named(save):
    path = save("a.csv", "question,answer\nПривет,Здравствуйте\n".encode("cp1251"))
    assert "data.encoding=cp1251" in refusal(path)
    assert read(path, encoding="cp1251") == [chat("Привет", "Здравствуйте")]
    assert read(save("b.csv", "question,answer\nДа,Нет\n"), encoding="cp1251") == [
        chat("Да", "Нет")
    ]


def test_a_stray_byte_in_utf8_fails_only_its_row(save):
    path = save("a.csv", "question,answer\nçà,où\n".encode() + b"x,caf\xe9\n")
    assert "utf-8 finds the row" in refusal(path)
    assert "row 3: there is a broken character after 'caf'" in refusal(path, encoding="utf-8")
    assert read(path, encoding="utf-8", skip_bad_rows=True) == [chat("çà", "où")]


def test_an_accent_after_megabytes_of_ascii_still_decides_the_encoding(save):
    text = "question,answer\n" + f"a,{'b' * 999}\n" * 1100 + "é,€\n"
    for encoding in ("utf-8", "cp1252", "utf-16-le"):
        assert read(save("a.csv", text.encode(encoding)))[-1] == chat("é", "€")


def test_an_array_longer_than_a_block_is_read_across_its_seams(save):
    rows = [{"question": f"{n} é\n" * 900, "answer": n + 0.5} for n in range(300)]
    records = read(save("a.json", json.dumps(rows)))
    assert records == [chat(row["question"], str(row["answer"])) for row in rows]


def test_plain_text_passages_join_up_to_the_file(save):
    text = "".join(f"Line {n}, of a play.\n" + "\n" * (n % 7 == 0) for n in range(900))
    text += "\n" * 9000 + "x" * 9000 + " The end"
    for name in ("a.txt", "a.md"):
        passages = [record["text"] for record in read(save(name, text))]
        assert len(passages) > 10
        assert "".join(passages) == text


def test_a_workbook_is_read_from_its_sheets_with_known_headers(save):
    rows = [["FAQ"], [], *[[None, *row] for row in (HEADER, *ROWS)]]
    path = save("a.xlsx", workbook(Notes=[["Read me"]], One=rows[:6], Two=[rows[2], *rows[6:]]))
    assert read(path) == EXPECTED
    assert read(path, subset="Two") == EXPECTED[3:]
    assert read(path, subset="One", split="Two") == EXPECTED[3:]  # as for data.eval_split=Two
    assert "Did you mean Two?" in refusal(path, subset="two")


def test_a_workbook_names_the_sheet_and_row_of_a_bad_cell(save):
    path = save("a.xlsx", workbook(FAQ=[HEADER, ("a", 1), (), ("b", None)], Notes=[]))
    assert 'a.xlsx, sheet "FAQ", row 4: "answer" is empty' in refusal(path)


def test_a_workbooks_numbers_and_dates_read_as_they_are_shown(tmp_path):
    cells = {"007": (7, "000"), "1.10": (1.1, "0.00"), "42": (42, "General")}
    cells |= {"01.03.2024": (datetime.date(2024, 3, 1), "dd.mm.yyyy")}
    book = openpyxl.Workbook()
    book.active.append(HEADER)
    for row, (value, code) in enumerate(cells.values(), 2):
        book.active.append(["q_x000D_\nr", value])
        book.active.cell(row, 2).number_format = code
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [chat("q\nr", shown) for shown in cells]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (12.0, "@", "12"),
        (True, "General", "TRUE"),
        (0.125, "0%", "13%"),
        (0.5, "0.0#", "0.5"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
        (0.5, "# ?/?", "0.5"),
        (datetime.datetime(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1), "[$-409]d\\-mmm\\-yy;@", "1-Mar-24"),
        (datetime.datetime(2024, 3, 1, 14, 5), "yyyy-mm-dd hh:mm", "2024-03-01 14:05"),
        (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
        (datetime.timedelta(hours=26, minutes=3), "[h]:mm", "26:03"),
    ],
)
def test_cell_formats(value, code, shown):
    assert as_shown(value, code) == shown


def test_parquet_and_arrow_files(tmp_path):
    import pyarrow as pa
    from pyarrow import feather, parquet

    parquet.write_table(pa.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    feather.write_feather(pa.Table.from_pylist(EXPECTED), tmp_path / "a.arrow")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.arrow") == EXPECTED
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    assert "damaged or incomplete" in refusal(tmp_path / "b.parquet")


def test_the_keys_that_arrow_adds_to_objects_are_taken_out_again(tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    rows = [{"question": "q", "answer": {"x": 1}}, {"question": "q", "answer": {"y": 2}}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [chat("q", '{"x": 1}'), chat("q", '{"y": 2}')]


GOOD = '{"question": "a", "answer": "b"}\n'
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
REFUSED = {
    "pointer.parquet": (LFS, "is a Git LFS pointer"),
    "pointer.txt": (LFS, "is a Git LFS pointer"),
    "page.jsonl": ("\n<!DOCTYPE html>\n<html><body>404", "is an HTML page"),
    "page.txt": ("<html lang=en>Sign in", "is an HTML page"),
    "reply.txt": ("404: Not Found", "is a web server's error message"),
    "mac.csv": ("question,answer\ncafé,Tür\n".encode("mac_roman"), "mac_roman"),
    "titled.csv": ("Fragen, 2024\n\nFrage,Antwort\nWer?,Ich\n", "are: Frage, Antwort."),
    "empty.xlsx": ("", "is empty"),
    "header.csv": ("question,answer\n", "no rows"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as plain .xlsx"),
    "cut.xlsx": (workbook(A=[HEADER])[:300], "not a whole .xlsx"),
    "cut.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-20], "incomplete gzip"),
    "image.txt": (b"\x89PNG" + bytes(range(256)) * 4, "not a text file"),
    "cut.json": ("[\n" + GOOD + ",", "before its array is closed"),
    "broken.json": (f"[\n{GOOD},\n{{'a': 1}}]", "line 4: this is not valid JSON"),
    "broken.jsonl": (GOOD + "\n{oops\n", "line 3: this is not valid JSON"),
    "twice.jsonl": (GOOD + '{"answer": 1, "answer": 2}', 'line 2: the key "answer" appears twice'),
    "half.jsonl": (GOOD + GOOD.replace("b", "\\ud83d"), "line 2: there is a broken character"),
    "comma.csv": ('question,answer\n"a\nb",c\nd,e, f\n', "row 3 (line 4): the row has 3 cells"),
    "quote.csv": ('question,answer\na,"b\nc,d\n', "row 2: a quote is never closed"),
    "same.csv": ("question,answer,answer\na,b,c\n", "could each be the output"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(name, save):
    content, cause = REFUSED[name]
    message = refusal(save(name, content))
    assert name in message
    assert cause in message
    assert "\n" not in message


@pytest.mark.parametrize("depth", [MAX_DEPTH, 100_000])
def test_a_row_nested_too_deep_is_refused(depth, save):
    row = f'{{"question": "a", "answer": {"[" * depth}{"]" * depth}}}\n'
    assert "line 2: the row is nested deeper" in refusal(save("a.jsonl", GOOD + row))
    assert "nested deeper" in refusal(save("a.json", f"[{row}]"))


def test_a_row_that_is_too_long_is_refused_and_can_be_skipped(save):
    huge = "x" * MAX_ROW_CHARACTERS
    lines = save("a.jsonl", GOOD.replace("b", huge) + GOOD)
    assert "line 1: the row is longer than the limit" in refusal(lines)
    assert read(lines, skip_bad_rows=True) == [chat("a", "b")]
    assert "longer than the limit" in refusal(save("a.json", f"[{GOOD.replace('b', huge)}]"))
    assert "longer than the limit" in refusal(save("a.csv", f"question,answer\na,{huge}"))
