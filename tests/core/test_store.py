import subprocess
import sys
from pathlib import Path

import pytest

from cogexp.core.files import share
from cogexp.core.store import Store, content_hash, fingerprint, prunable, prune, take_inventory


def write(text):
    return lambda folder: (folder / "out").write_text(text)


def get(store, inputs, text):
    entry = store.get("stage", inputs, write(text), "the output")
    return (entry.path / "out").read_text(), entry.reused


def test_equal_inputs_reuse_and_say_so(tmp_path, capsys):
    assert get(Store(tmp_path), {"a": 1, "b": 2}, "first") == ("first", False)
    assert get(Store(tmp_path), {"b": 2, "a": 1}, "second") == ("first", True)
    assert get(Store(tmp_path), {"a": 1, "b": 3}, "third") == ("third", False)
    assert capsys.readouterr().err.count("Reusing the output") == 1


def test_fresh_recomputes_once_for_each_command(tmp_path):
    get(Store(tmp_path), {}, "old")
    assert get(Store(tmp_path, fresh="one"), {}, "new") == ("new", False)
    assert get(Store(tmp_path, fresh="one"), {}, "newer") == ("new", True)
    assert get(Store(tmp_path, fresh="two"), {}, "newest") == ("newest", False)


def test_an_output_that_is_made_again_with_other_bits_gets_another_key(tmp_path):
    def key(text, fresh):
        return Store(tmp_path, fresh).get("stage", {}, write(text), "it", varying="out").key

    first = key("bits", None)
    assert key("bits", "one") == first != key("other bits", "two") == key("unused", None)


def test_a_stopped_fresh_command_keeps_its_own_progress_and_not_the_old_output(tmp_path):
    def stop(store):
        def make(folder):
            with (store.work_folder("stage", {}) / "steps").open("a") as file:
                file.write("+")
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            store.get("stage", {}, make, "it")
        return next(tmp_path.rglob("steps")).read_text()

    get(Store(tmp_path), {}, "old")
    steps = [stop(Store(tmp_path, fresh)) for fresh in ("one", "one", None, "two")]
    assert steps == ["+", "++", "+++", "+"]


def test_a_failure_leaves_no_output_but_keeps_the_progress(tmp_path):
    store = Store(tmp_path)

    def fail(folder):
        write("half")(folder)
        write("progress")(store.work_folder("stage", {}))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.get("stage", {}, fail, "it")
    assert [path.read_text() for path in tmp_path.rglob("out")] == ["progress"]
    assert get(store, {}, "whole") == ("whole", False)
    assert [path.read_text() for path in tmp_path.rglob("out")] == ["whole"]


def test_a_damaged_output_is_made_again(tmp_path, capsys):
    get(Store(tmp_path), {}, "whole")
    next(tmp_path.rglob("out")).write_text("cut")
    assert get(Store(tmp_path), {}, "again") == ("again", False)
    assert "damaged" in capsys.readouterr().err


HOLDER = """
import pathlib, sys, time
from cogexp.core.store import Store
def make(folder):
    (folder / "half").touch()
    print("holding", flush=True)
    time.sleep(600)
Store(pathlib.Path(sys.argv[1])).get("stage", {}, make, "it")
"""


def test_killing_the_holder_of_a_lock_frees_the_one_who_waits(tmp_path, monkeypatch):
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path], stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"holding\n"
        said = []
        monkeypatch.setattr(
            "cogexp.core.console.say", lambda text: (said.append(text), holder.kill())
        )
        assert get(Store(tmp_path), {}, "mine") == ("mine", False)
    assert said == ["Waiting for another process that is making the output."]
    assert not list(tmp_path.rglob("half"))


def test_fingerprints_go_by_content_never_by_path(tmp_path):
    with pytest.raises(TypeError):
        fingerprint({"data": Path("a.csv")})
    write("one")(tmp_path)
    before = content_hash(tmp_path)
    write("two")(tmp_path)
    assert content_hash(tmp_path) != before


def test_small_files_are_copied_and_large_ones_linked_read_only(tmp_path):
    (tmp_path / "from").mkdir()
    (tmp_path / "from" / "small").write_bytes(b"x")
    (tmp_path / "from" / "large").write_bytes(bytes(9_000_000))
    for _ in range(2):
        share(tmp_path / "from", tmp_path / "to")
    assert sorted(path.name for path in (tmp_path / "to").iterdir()) == ["large", "small"]
    assert not (tmp_path / "to" / "small").samefile(tmp_path / "from" / "small")
    assert (tmp_path / "to" / "large").samefile(tmp_path / "from" / "large")
    assert (tmp_path / "to" / "large").stat().st_mode & 0o222 == 0


@pytest.mark.parametrize(("name", "content"), [("out", "WHOLE"), ("entry.json", "[]")])
def test_damage_that_keeps_the_size_or_the_syntax_is_found(tmp_path, name, content):
    get(Store(tmp_path), {}, "whole")
    next(tmp_path.rglob(name)).write_text(content)
    assert get(Store(tmp_path), {}, "again") == ("again", False)


def test_what_a_live_run_has_got_outlives_a_fresh_run_and_pruning(tmp_path):
    def clean():
        prune(prunable(take_inventory(tmp_path)))

    with Store(tmp_path) as live:
        held = live.get("stage", {}, write("old"), "it").path / "out"
        clean()
        assert get(Store(tmp_path, fresh="other"), {}, "new") == ("new", False)
        clean()
        assert held.read_text() == "old"
        assert get(Store(tmp_path), {}, "unused") == ("new", True)
    clean()
    assert not list(tmp_path.rglob("out"))
