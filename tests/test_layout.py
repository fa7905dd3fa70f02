"""The tree is as docs/architecture.md says, and the lens stands without POSIX."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.command import TINY, twinlens

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/twinlens"
PAGE = (ROOT / "docs/architecture.md").read_text()
ORDER = [
    path.removesuffix(".py").strip("/").replace("/", ".")
    for path in re.findall(r"^\| `([\w/]+(?:/|\.py))` \|", PAGE, re.MULTILINE)
]


def rank(module):
    return next((n for n, name in enumerate(ORDER) if f"{module}.".startswith(f"{name}.")), None)


def named_in(code):
    """Every module that the code imports, or names in a string."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("twinlens.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                yield f"{node.module}.{alias.name}".removeprefix("twinlens.")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\b(?:cli|api|lab|lens)\.[a-z_.]+", node.value)


def upward(module, code):
    ranks = ((name, rank(name)) for name in named_in(code))
    wing = [name for name in named_in(code) if name == "lab" and module.startswith("lens")]
    return wing + [name for name, found in ranks if found is not None and found < rank(module)]


def test_imports_point_down_the_list():
    for path in SOURCE.rglob("*.py"):
        module = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        if module not in ("__init__", "__main__", "lab.__init__", "lens.__init__"):
            assert rank(module) is not None, f"{module} is not in docs/architecture.md"
            assert not upward(module, path.read_text()), module


@pytest.mark.parametrize(
    "code",
    [
        "import twinlens.lab.study.config",
        "from twinlens import lab",
        "def f():\n from twinlens.lens import run",
        "is_a(value, 'twinlens.lab.analysis.network', 'Network')",
    ],
)
def test_an_import_that_points_up_is_caught(code):
    assert upward("lens.engine.collect", code)


def test_no_folder_is_crowded():
    for folder in SOURCE.glob("**/__init__.py"):
        assert len(list(folder.parent.glob("[!_]*.py"))) <= 15, folder.parent


def test_only_the_registry_reads_the_name_of_a_kind():
    tests = re.compile(r"""(needs|kind\.name)["']?\]? +(==|!=|in|not in) """)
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
