import json
import re
import sys

import pytest

from cogexp.cli import main
from cogexp.runtime.llama.header import read_header
from tests.doctor.faults import EOS, FAULTS, LLAMA_2, TEMPLATE, edit, token


def doctor(*arguments):
    return main(["doctor", *map(str, arguments)])


def test_fix_repairs_one_fault_after_another_in_a_copy(talker, broken, tmp_path, capsys):
    edit(talker, broken, {TEMPLATE: LLAMA_2, EOS: token(talker, "Ġis")})
    before, fixed = broken.read_bytes(), tmp_path / "fixed.gguf"
    assert doctor(broken, "--fix", fixed, "--json") == 0
    original, copy = json.loads(capsys.readouterr().out)
    assert (original["file"], original["healthy"]) == (str(broken), False)
    assert original["findings"][0].keys() >= {"cause", "evidence", "remedy"}
    assert (copy["file"], copy["healthy"]) == (str(fixed), True)
    assert copy["observations"]["first reply"] == "'It is Paris.'"
    assert read_header(fixed).metadata[EOS] == token(talker, "<|im_end|>")
    assert broken.read_bytes() == before


def test_fix_writes_nothing_where_metadata_cannot_help(talker, broken, tmp_path, capsys):
    FAULTS["cut short"].make(talker, broken)
    assert doctor(broken, "--fix", tmp_path / "fixed.gguf") == 1
    assert "was not written" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [broken]


def test_files_stand_side_by_side_and_control_characters_stay_text(talker, tmp_path, capsys):
    nasty = "\x1b]0;x\x07\x9b2J\u202e"
    refusing = {TEMPLATE: "{{ raise_exception('" + nasty + "') }}"}
    files = [
        edit(talker, tmp_path / "a.gguf", refusing),
        edit(talker, tmp_path / "b.gguf", {"general.architecture": nasty}),
        tmp_path / f"{nasty}.gguf",
    ]
    # The model now writes an escape where it wrote a P: "ě" is how BPE spells that byte.
    header = read_header(files[0])
    data, (start, end) = files[0].read_bytes(), header.spans["tokenizer.ggml.tokens"]
    letter, escape = b"\x01" + bytes(7) + b"P", b"\x02" + bytes(7) + "ě".encode()
    swapped = escape.join(part.replace(escape, letter) for part in data[start:end].split(letter))
    files[0].write_bytes(data[:start] + swapped + data[end:])
    assert doctor(*files, "--log", tmp_path / "log.txt") == 1
    out, err = capsys.readouterr()
    assert re.search(r"verdict +wrong_chat_template +unsupported +missing_file\n", out)
    log = (tmp_path / "log.txt").read_text()
    assert "unknown model architecture" in log
    assert r"\x1baris" in out and r"\x1b]0;x" in out
    assert not set("\x1b\x07\x9b\u202e") & set(out + err + log)


@pytest.mark.parametrize(
    "arguments",
    [
        ["{talker}", "--fix", "{talker}"],
        ["{talker}", "--fix", "{link}"],
        ["{talker}", "{talker}", "--fix", "{new}"],
        ["{talker}", "--log", "{link}"],
        ["{talker}", "--reference", "{new}"],
        ["{talker}", "--reference", "{folder}"],
        ["{talker}", "--reference", __file__],
    ],
)
def test_a_wrong_call_exits_with_2(arguments, talker, tmp_path, capsys):
    (tmp_path / "link").symlink_to(talker)
    names = {"link": tmp_path / "link", "new": tmp_path / "new.gguf", "folder": tmp_path}
    assert doctor(*(word.format(talker=talker, **names) for word in arguments)) == 2
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 1


@pytest.mark.parametrize("option", ["--timeout=0", "--timeout=nan", "--context=-1", "--threads=x"])
def test_a_wrong_number_exits_with_2(option):
    with pytest.raises(SystemExit) as exit:
        sys.exit(doctor("model.gguf", option))
    assert exit.value.code == 2
