"""A folder of results is replaced whole, and holds the user's own files safely."""

import shutil

import numpy as np
import pytest

import twinlens as tl
from tests.command import TINY, twinlens
from twinlens.lens.report import page

X, Y = np.random.default_rng(0).standard_normal((2, 200, 3))


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    def draw(folder, name, spec):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.svg").write_text(repr(spec))

    monkeypatch.setattr(page, "_write_figure", draw)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def comparisons():
    layers = {"p": X, "q": X**2}
    return tl.compare({"a": layers, "b": layers | {"q": Y}}, "cca"), tl.compare({"c": X, "d": Y})


@pytest.mark.parametrize("stopped_in", ["os.fsync", "shutil.move"])
@pytest.mark.parametrize("calls", [1, 3, 7])
def test_ctrl_c_leaves_the_old_comparison_or_the_new(tmp_path, monkeypatch, stopped_in, calls):
    old, new = comparisons()
    for name, result in {"old": old, "new": new, "both": old}.items():
        result.save(tmp_path / name)
    module, name = stopped_in.split(".")
    real, seen = getattr(__import__(module), name), []

    def interrupted(*arguments):
        seen.append(arguments)
        if len(seen) == calls:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(stopped_in, interrupted)
    with pytest.raises(KeyboardInterrupt):
        new.save(tmp_path / "both")
    assert contents(tmp_path / "both") == contents(tmp_path / ("old" if module == "os" else "new"))


def test_a_save_that_was_killed_while_moving_is_finished_by_whoever_opens_it(tmp_path, monkeypatch):
    old, new = comparisons()
    old.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            new.save(tmp_path)
    assert tl.load(tmp_path).summary == new.summary
    assert not list(tmp_path.glob(".*"))


def test_a_users_own_table_is_neither_read_nor_removed(tmp_path):
    old, new = comparisons()
    old.save(tmp_path)
    (mine := tmp_path / "tables" / "mine.csv").write_bytes(b'"\xff\n1,2,3')
    assert tl.load(tmp_path).summary == old.summary
    new.save(tmp_path)
    assert mine.exists()


def test_nor_is_it_in_a_study(tiny_run, tmp_path):
    shutil.copytree(tiny_run, folder := tmp_path / "run")
    (folder / "tables" / "accuracy_by_me.csv").write_text("a,b\n1,2\n")
    assert tl.load(folder).tables.keys() == tl.load(tiny_run).tables.keys()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    comparisons()[1].save("~/out")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert len(tl.load("~/out").table) == 2
    (tmp_path / "home/texts.txt").write_text("a\nbb\nccc\ndddd\n")
    (tmp_path / "home/groups.txt").write_text("p\np\nq\nq\n")
    models = dict.fromkeys("ab", lambda texts: np.array([[len(text)] for text in texts]))
    assert (
        tl.compare(models, "cka", inputs="~/texts.txt", groups="~/groups.txt").table["rows"][0] == 4
    )


@pytest.mark.parametrize("command", [["compare", "absent.npy", "too.npy"], ["study", *TINY]])
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path, command):
    errors = twinlens(*command, "--out", tmp_path / ("x" * 300), status=2).stderr
    assert errors.startswith("Error: Cannot write to")
