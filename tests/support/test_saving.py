"""A folder of results is replaced whole, and holds the user's own files safely."""

import csv
import errno
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import twinlens as tl
from tests.command import DATA, TINY, twinlens
from twinlens.lab.report.results import finish
from twinlens.lab.study.folder import RunFolder
from twinlens.lens.report import page
from twinlens.support.files import write_whole
from twinlens.support.tables import read_table, write_table

X, Y = np.random.default_rng(0).standard_normal((2, 200, 3))


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    def draw(folder, name, spec):
        write_whole(folder / f"{name}.svg", repr(spec))

    monkeypatch.setattr(page, "_write_figure", draw)
    monkeypatch.setattr(page.vl_convert, "javascript_bundle", lambda **_: "")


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
    assert not list(tmp_path.glob(".twinlens-sav*"))


def full_from(monkeypatch, first, calls=("fsync", "mkdir", "rename", "replace")):
    """The disk is full from the `first` call that needs room. It gives the calls that failed."""
    count, failed = itertools.count(), []

    def call(real, *arguments, **options):
        if next(count) >= first:
            failed.append(real)
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    for name in calls:
        monkeypatch.setattr(os, name, partial(call, getattr(os, name)))
    return failed


@pytest.mark.heavy
@pytest.mark.slow
def test_after_a_failure_at_any_write_the_folder_is_the_old_result_or_the_new(
    tmp_path, monkeypatch
):
    old, new = comparisons()
    page_of_new = new._page()
    monkeypatch.setattr(new, "_page", lambda: page_of_new)
    for name, result in {"old": old, "new": new}.items():
        result.save(tmp_path / name)
    whole, seen = [contents(tmp_path / name) for name in ("old", "new")], set()
    for first in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(first))
        with monkeypatch.context() as patch:
            failed = full_from(patch, first)
            with suppress(OSError):
                new.save(folder)
        assert tl.load(folder).summary in (old.summary, new.summary)
        seen.add(whole.index(contents(folder)))
        if not failed:
            break
    assert seen == {0, 1}
    assert first > 20


@pytest.mark.parametrize("first", [0, 16])
def test_a_study_keeps_its_report_when_the_disk_fills(tiny_run, tmp_path, monkeypatch, first):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    full_from(monkeypatch, first, ["fsync"])
    with pytest.raises(OSError, match="No space"):
        finish(RunFolder.open(folder))
    assert contents(folder) == contents(tiny_run)


@pytest.mark.heavy
def test_saves_and_loads_at_once_meet_only_whole_results(tmp_path):
    """Each thread opens the lock file for itself, and so contends as a process would."""
    results = comparisons()
    for number, result in enumerate(results):
        result.save(tmp_path / str(number))
    folder = shutil.copytree(tmp_path / "0", tmp_path / "shared")
    (folder / ".twinlens-lock").unlink()  # as an earlier release left it
    with ThreadPoolExecutor(4) as threads:
        saves = [threads.submit(result.save, folder) for result in results * 3]
        while not all(save.done() for save in saves):
            assert tl.load(folder).summary in [result.summary for result in results]
    assert [save.result() for save in saves] == [None] * 6
    assert contents(folder) in [contents(tmp_path / name) for name in "01"]


@settings(max_examples=60)
@given(st.lists(st.text("\r\n\t'\",=+-@a ", max_size=6), min_size=1, max_size=4))
@example(["old\r=1+1"])
def test_any_text_stays_one_cell_and_no_formula(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    table = pd.DataFrame({"text": texts, "value": 0.5, "a factor": [f"{x}!" for x in texts]})
    write_table(path, table)
    rows = list(csv.reader(io.StringIO(path.read_bytes().decode(), newline="")))
    assert [len(row) for row in rows] == [3] * (1 + len(texts))
    assert not any(cell.startswith(tuple("=+-@\t\r")) for row in rows for cell in row)
    assert read_table(path).to_dict("list") == table.to_dict("list")


def test_what_format_2_stored_opens_whole_and_unchanged(tmp_path):
    shutil.unpack_archive(DATA / "release-f31caac.zip", tmp_path)
    before, check = contents(tmp_path), tl.load(tmp_path / "check")
    assert (check.passed, check.culprit) == (False, "hidden.2")
    assert check.examples["text"].iloc[-1] == "the bridge\r=1+1"
    assert "Perplexity goes from" in check.summary
    assert tl.load(tmp_path / "check-without-requirements").passed is None
    assert len(tl.load(tmp_path / "comparison").table) == 51
    assert len(tl.load(tmp_path / "study").tables["models"]) == 4
    assert contents(tmp_path) == before
    check.save(tmp_path / "check")
    assert tl.load(tmp_path / "check").summary == check.summary


@pytest.mark.parametrize("during", ["shutil.copyfileobj", "os.fsync"])
def test_sigterm_leaves_no_temporary_file(tmp_path, during):
    np.savez(tmp_path / "x.npz", a=X, b=Y)
    (tmp_path / "temporary").mkdir()
    script = (
        f"import os, shutil, signal; {during} = lambda *_: signal.raise_signal(signal.SIGTERM);"
        "import twinlens.cli; twinlens.cli.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "compare", "x.npz", "x.npz", "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        capture_output=True,
    )
    assert done.returncode == 128 + signal.SIGTERM
    left = {path.name for path in tmp_path.rglob("*")}
    assert left <= {"x.npz", "temporary", "out", ".twinlens-lock"}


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
