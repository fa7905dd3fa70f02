"""Whether a study is at work in a folder: by a lock that frees itself, or in Slurm's queue."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from twinlens.errors import Failure, InputError
from twinlens.support.files import read_json


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=1)  # `status` takes it briefly
    except filelock.Timeout:
        raise InputError(
            f"Another twinlens is running in {folder}. Wait for it, stop it, or use another "
            "folder; `twinlens status` shows how far it is."
        ) from None
    with held:
        yield


def is_locked(folder: Path) -> bool:
    """It writes nothing, since the folder may be a colleague's."""
    path = folder / ".lock"
    try:  # NFS locks only a file that is open for writing
        with path.open("r+" if os.access(path, os.W_OK) else "r") as file:
            return not filelock.lock_descriptor(file.fileno(), blocking=False)
    except FileNotFoundError:
        return False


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
