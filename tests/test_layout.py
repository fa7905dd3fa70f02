"""Only the registry knows the kinds by name, and the lens stands without POSIX."""

import re
import subprocess
import sys
from pathlib import Path

from tests.command import TINY, twinlens

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/twinlens"


def test_only_the_registry_reads_the_name_of_a_kind():
    tests = re.compile(r"""(if needs|\.needs|needs"\]|kind\.name) +(==|!=|in|not in) """)
    assert [path.name for path in SOURCE.rglob("*.py") if tests.search(path.read_text())] == [
        "registry.py"
    ]


WITHOUT_POSIX = (
    "import signal, sys; sys.modules['fcntl'] = None; del signal.SIGUSR2, signal.SIGKILL;"
)


def test_without_posix_a_study_says_what_it_needs_and_the_lens_works(tmp_path):
    command = [sys.executable, "-c", WITHOUT_POSIX + "import twinlens.cli; twinlens.cli.main()"]
    errors = twinlens("study", *TINY, status=2, command=command, cwd=tmp_path).stderr
    assert errors == "Error: A study needs POSIX locks and signals: use Linux, macOS or WSL.\n"
    (tmp_path / "x.csv").write_text("a,b\n1.5,2.5\n3.5,1.0\n0.5,0.5\n2.0,7.5\n")
    shown = twinlens("compare", "x.csv", "x.csv", command=command, cwd=tmp_path).stdout
    assert "1.0000" in shown


def test_without_posix_a_run_still_opens(tiny_run):
    script = WITHOUT_POSIX + "import twinlens; print(len(twinlens.load(sys.argv[1]).tables))"
    assert int(subprocess.check_output([sys.executable, "-c", script, tiny_run])) > 10
