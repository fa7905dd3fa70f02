import json

import pytest

from tests.command import twinlens
from twinlens import InputError
from twinlens.lab.tasks.dyck import text
from twinlens.support.text import TextFile

CLEAN = "(a (b b) a) END\n(aa aa) (z z) END\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(" ", "\t").rstrip().encode(),
        CLEAN.replace(" END", "").encode(),
        f"# café\n\n{CLEAN}\n  \n".encode("cp1252"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "sentences.txt").write_bytes(saved)
    sentences = text.read(TextFile(path))
    assert sentences.brackets.tolist() == [1, 3, 4, 2, 53, 54, 51, 52]
    assert list(text.to_lines(sentences)) == CLEAN.splitlines()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(a (b a) b) END", r"token 3: 'a\)' cannot close '\(b' \(token 2\). Expected 'b\)'"),
        ("(a a) b) END", r"token 3: 'b\)' closes nothing"),
        ("(a (b b) END", r"token 1: '\(a' is never closed"),
        ("(a a) END (b b) END", "token 3: 'END' is followed by more"),
        ("([ ])", "token 1: .* is not a bracket"),
        ("END", "token 1: the sentence is empty"),
    ],
)
def test_bad_text_is_placed_by_line_and_token(line, message):
    with pytest.raises(InputError, match=f"mine, line 3, {message}"):
        text.parse(["(a a) END", "", line], "mine")


@pytest.mark.parametrize(
    ("saved", "message"), [(b"", "no sentences"), (b"PK\3\4\0\0", "not utf-8 text")]
)
def test_a_file_without_sentences_is_refused(tmp_path, saved, message):
    (path := tmp_path / "file").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        text.read(TextFile(path))


def test_sample_and_check_commands(tmp_path):
    sample = ["dyck", "sample", "--types", 30, "--depth", 4, "--count", 300, "--max-length", 20]
    lines = twinlens(*sample).stdout
    assert lines == twinlens(*sample, "--seed", 0).stdout != twinlens(*sample, "--seed", 1).stdout
    (path := tmp_path / "sample.txt").write_text(lines)
    assert json.loads(twinlens("dyck", "check", path, "--json").stdout) == {
        "sentences": 300,
        "brackets": len(lines.split()) - 300,
        "longest": 18,
        "deepest": 4,
        "types": 30,
    }


def test_a_users_text_cannot_steer_the_terminal(tmp_path):
    (path := tmp_path / "[bold]\x1b[2J.txt").write_text("(a [red] a)")
    shown = twinlens("dyck", "check", path, status=2).stderr
    assert "[bold]\\x1b[2J.txt, line 1, token 2: '[red]'" in shown
