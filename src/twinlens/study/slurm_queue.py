"""Which of a folder's jobs Slurm still has."""

import shutil
import subprocess
from pathlib import Path

from twinlens.errors import Failure
from twinlens.study.folder import read_json


def record_path(folder: Path) -> Path:
    return folder / "slurm" / "jobs.json"


def queued_jobs(folder: Path) -> list[str]:
    """Asks `squeue`, because `sacct` fails on clusters that keep no accounts."""
    submitted = read_json(record_path(folder))
    if not submitted or not shutil.which("squeue"):
        return []
    query = ["squeue", "--noheader", "--format=%F", f"--name={submitted['name']}"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    if listed.returncode:
        raise Failure(
            f"Cannot ask Slurm about this study's jobs: {listed.stderr.strip()}. Try again, or if "
            f"they have all ended, delete {record_path(folder)}."
        )
    return sorted(set(listed.stdout.split()))
