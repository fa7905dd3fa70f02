"""Running the real command, as a user would."""

import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "twinlens"]
DATA = Path(__file__).parent / "data"
TINY = [str(DATA / "tiny.toml")]


# Rendering figures takes longer than the rest of a tiny study, and a test of tables need not wait.
UNRENDERED = [
    sys.executable,
    "-c",
    "import twinlens.cli, twinlens.lens.report.page as page;"
    "page._write_figure = page.vl_convert.javascript_bundle = lambda *_, **__: '';"
    "twinlens.cli.main()",
]


def twinlens(*arguments, status=0, command=COMMAND, **options):
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def contents(folder, pattern="**/*"):
    paths = (path for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
