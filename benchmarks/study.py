"""What a whole study costs, and whether `--dry-run` foresees it.

python -m benchmarks.study [CASE]...
"""

import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Side, spread
from twinlens.lab.analysis.plan import comparisons
from twinlens.lab.runner.checks import check
from twinlens.lab.runner.engines import Engine
from twinlens.lab.runner.estimates.forecast import forecast
from twinlens.lab.runner.machine import cores, start_jax
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.study_file import load_config
from twinlens.support.progress import Observer

WIDE = ["models.widths=[256]", "models.seeds=[0,1]", "training.steps=400", "data.eval_sentences=50"]


def timed(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "twinlens", *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def foreseen(path, preset, settings=()):
    folder = RunFolder(path, load_config(preset, settings))
    with contextlib.redirect_stderr(io.StringIO()):
        found = forecast(folder, check(folder)[1], Engine(), cores(), Observer())
    seconds = timed("study", preset, "--out", str(path), *(f"--set={each}" for each in settings))
    print(
        f"{preset} {' '.join(settings)}: {seconds:.0f} s; --dry-run said {found.seconds:.0f} s "
        f"({found.seconds / seconds - 1:+.0%})",
        flush=True,
    )


def analysis(path, settings):
    """The last step's comparisons in one worker, with the compiling done."""
    start_jax()
    from twinlens.lab.analysis.compare import compare

    config = load_config("quick", settings)
    folder = RunFolder(Path(tempfile.mkdtemp(dir=path)), config)
    (folder.path / "models").symlink_to(path / "models")
    splits = check(RunFolder(folder.path / "unused", config))[1].sentences
    tasks = [t for t in comparisons(config, list(config.members.values())) if t.is_last(config)]

    def run(some=tasks, splits=splits):
        shutil.rmtree(folder.path / "analysis", ignore_errors=True)
        for task in some:
            compare(task, folder, splits)

    run([task for task in tasks if task.pairs == "seeds"], {s: x[:30] for s, x in splits.items()})
    return run


def versus(title, path, first, second):
    with (
        Side(analysis, path, first, each_core=True) as a,
        Side(analysis, path, second, each_core=True) as b,
    ):
        a.run()
        b.run()
    print(
        f"{title}: {b.seconds[0]:.1f} s against {a.seconds[0]:.1f} s "
        f"({b.seconds[0] / a.seconds[0]:.2f}×), {b.peak / 1e6:.0f} MB against "
        f"{a.peak / 1e6:.0f} MB ({b.peak / a.peak:.2f}×)",
        flush=True,
    )


def quick(path):
    foreseen(path, "quick")
    scored = ["analysis.role_measures=[]", "analysis.ranked_measures=[]"]
    versus("With intervals", path, [*scored, "analysis.intervals=false"], scored)
    one = [*scored, "models.widths=[32]"]
    versus("Ten times the sentences", path, one, [*one, "data.eval_sentences=5000"])


CASES = {
    "help": lambda path: print(f"--help: {spread([timed('--help') for _ in range(7)], 2)} s"),
    "quick": quick,
    "wide": lambda path: foreseen(path, "laptop", WIDE),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as name:
            CASES[case](Path(name) / "run")
