import pytest

from cogexp.core.config.targets import source_key

FILES = {
    "own_model.py": "from own_sizes import WIDTH\ndef build():\n    from own_parts import deep\n",
    "own_sizes.py": "WIDTH = 8\n",
    "own_parts/__init__.py": "",
    "own_parts/deep.py": "import torch.nn\nfrom .deeper import X\n",
    "own_parts/deeper.py": "import a_package_that_is_not_installed\nX = 1\n",
    "own_unused.py": "",
}


@pytest.mark.parametrize("edited", FILES)
def test_the_key_covers_every_file_that_a_target_imports(edited, tmp_path, monkeypatch):
    prefix = f"own{list(FILES).index(edited)}_"  # Python keeps each module that it has imported
    for name, text in FILES.items():
        path = tmp_path / name.replace("own_", prefix)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text.replace("own_", prefix))
    monkeypatch.syspath_prepend(tmp_path)
    config = {"_target_": f"{prefix}model.build"}
    before = source_key(config)
    with (tmp_path / edited.replace("own_", prefix)).open("a") as file:
        file.write("Y = 2\n")
    assert (source_key(config) == before) == (edited == "own_unused.py")


@pytest.mark.parametrize("edited", ["put_there/__init__.py", "beside_it.py"])
def test_a_library_outside_site_packages_is_not_followed(edited, tmp_path, monkeypatch):
    suffix = edited[0]
    for name, text in {
        f"user_{suffix}.py": "def build():\n    import put_there, beside_it\n",
        "beside_it.py": "",
        "put_there/__init__.py": "",
        "put_there-1.0.dist-info/RECORD": "put_there/__init__.py,,\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = source_key({"_target_": f"user_{suffix}.build"})
    (tmp_path / edited).write_text("Y = 2\n")
    assert (source_key({"_target_": f"user_{suffix}.build"}) == before) == ("/" in edited)
