"""Kill a study at random moments, and check that it still ends with an undisturbed run's tables.

    python -m benchmarks.faults [KILLS] [SEED]

The kills are shared among sampling, training, analysis and reporting. Each is SIGKILL, to the
study and all its workers at once, and the number of workers changes from one attempt to the next.
"""

import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

STUDY = [
    "quick",
    "--set=models.widths=[16,32]",
    "--set=models.seeds=[0,1]",
    "--set=training.steps=1500",
]

STAGES = {
    # What is printed just before the stage, and the span of seconds after that to kill in.
    "sampling": ("", (0.3, 2.2)),
    "training": ("Training", (1, 9)),
    "analysis": ("Comparing", (0, 2)),
    "reporting": ("Drawing", (0, 7)),
}


def start(study, folder, workers):
    command = [sys.executable, "-m", "twinlens", "study", *study, f"--out={folder}"]
    return psutil.Popen(
        [*command, f"--workers={workers}"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(study, folder, workers):
    process = start(study, folder, workers)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors


def kill_during(stage, study, folder, rng):
    """Whether the study was still running when its moment came."""
    cue, span = STAGES[stage]
    with start(study, folder, workers=rng.choice([1, 2, 3])) as process:
        if cue:
            next((line for line in process.stderr if line.startswith(cue)), None)
        time.sleep(rng.uniform(*span))
        if process.poll() is not None:
            return False
        for victim in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    return True


def tables(folder):
    return {path.name: path.read_bytes() for path in (folder / "tables").iterdir()}


def main(kills=20, seed=0):
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        calm, troubled = Path(name) / "calm", Path(name) / "troubled"
        finish(STUDY, calm, workers=2)
        for number in range(kills):
            stage = list(STAGES)[len(STAGES) * number // kills]
            landed = kill_during(stage, STUDY, troubled, rng)
            print(f"{number + 1:2}. {'killed' if landed else 'ended before the kill'} in {stage}")
        finish(STUDY, troubled, workers=1)
        assert tables(troubled) == tables(calm), "the tables differ"
        print(f"All {len(tables(calm))} tables are identical, byte for byte.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
