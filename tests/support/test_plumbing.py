"""Decoding, sizes and progress."""

import io

import pytest
from rich.console import Console

import twinlens as tl
from twinlens.support.progress import Bar
from twinlens.support.sizes import memory_budget
from twinlens.support.text import TextFile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("plain_lines", [0, 2**19 - 1])
def test_the_first_accent_may_come_anywhere(tmp_path, encoding, plain_lines):
    text = "a\n" * plain_lines + "Déjà vu\n"  # the second count splits é at a piece's end
    (path := tmp_path / "x.txt").write_bytes(text.replace("\n", "\r").encode(encoding))
    assert TextFile(path).read() == text


def test_any_other_encoding_is_named(tmp_path, caplog):
    (path := tmp_path / "x.txt").write_bytes("こんにちは、世界".encode("shift_jis"))
    assert TextFile(path, "shift_jis").read() == "こんにちは、世界"
    with pytest.raises(tl.InputError, match="--encoding"):
        TextFile(path).read()
    with pytest.raises(tl.InputError, match="Unknown encoding 'klingon'"):
        TextFile(path, "klingon").read()


def test_sizes():
    sizes = {"2GB": 2e9, "2g": 2e9, "1.5 MiB": 1.5 * 2**20, "4ki": 4096, "1e9": 1e9, 3e9: 3e9}
    assert {size: memory_budget(size) for size in sizes} == sizes
    for odd in ("1,5GB", "2GB each", "-1", "", "1.2.3", "nan"):
        with pytest.raises(tl.InputError, match="such as '2GB'"):
            memory_budget(odd)


def test_a_bar_shows_text_as_it_is_and_gives_the_cursor_back():
    screen = io.StringIO()
    bar = Bar(Console(file=screen, force_terminal=True, force_interactive=True))
    bar.stage("[red]Training")
    bar.advance(0.5, "1 of 2 done")
    bar.close()
    assert "[red]Training: 50%, 1 of 2 done" in screen.getvalue()
    assert screen.getvalue().count("\x1b[?25l") == screen.getvalue().count("\x1b[?25h")
