"""Sharing out this machine: one single-threaded worker for each core, or one for each GPU.

The models are too small for threads to help. One thread also adds in one order, which is why the
results do not depend on the number of workers.
"""

import os
import platform
import shutil
import subprocess
import time
import warnings
import zlib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

_ONE_THREAD = (
    *("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    "VECLIB_MAXIMUM_THREADS",
)
KEPT_DAYS = 30


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jax_takes_gpus() -> bool:
    return os.environ.get("JAX_PLATFORMS") != "cpu" and bool(find_spec("jax_plugins"))


def gpus() -> list[str]:
    """The NVIDIA devices that this process may use, if JAX is installed with support for them."""
    return visible_gpus() if jax_takes_gpus() else []


def visible_gpus() -> list[str]:
    """The NVIDIA devices that this process may use, whether or not a library here can."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [device for device in visible.split(",") if device.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


def default_workers(*, on_cpu: bool = False) -> int:
    return cores() if on_cpu else len(gpus()) or cores()


def worker_environment(index: int, *, on_cpu: bool = False) -> dict[str, str]:
    """These are read when a library loads, so they are set before the worker starts."""
    settings = dict.fromkeys(_ONE_THREAD, "1")
    # glibc would hand each step's scratch memory back to the system, and fault it in again.
    # Raising its threshold for mapped blocks is not enough: width 256 needs more than the highest.
    settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**28)}
    settings |= {"MALLOC_ARENA_MAX": "2"}
    if not on_cpu and (devices := gpus()):
        settings["CUDA_VISIBLE_DEVICES"] = devices[index % len(devices)]
        settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    else:
        settings["JAX_PLATFORMS"] = "cpu"
    return dict(os.environ) | settings


def start_jax() -> None:
    """XLA sizes its thread pools by the cores that it may use, so show it one while it starts."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if allowed:
        os.sched_setaffinity(0, [allowed[os.getpid() % len(allowed)]])
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # type: ignore[no-untyped-call]
    jax.devices()
    if allowed:
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, allowed)


def leave_cards_to_workers() -> None:
    """JAX takes most of a card's memory at its first array. The environment is left alone, since
    workers and Slurm jobs inherit it."""
    if gpus():
        import jax

        jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]


def _processor_features() -> str:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{zlib.crc32(features.encode()):08x}"


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX was told where. Machines that share a home keep
    theirs apart, since a program may use instructions that another processor lacks."""
    import jax

    # JAX compiles again whatever it cannot read or write, as after a kill or on a full disk.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # there may be no home that can be written to
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "twinlens" / "compiled" / _processor_features()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings = {
            "compilation_cache_dir": str(folder),
            "persistent_cache_min_compile_time_secs": 0,
        }
        for name, value in settings.items():
            jax.config.update(f"jax_{name}", value)  # type: ignore[no-untyped-call]
        for program in folder.iterdir():
            if time.time() - program.stat().st_mtime > KEPT_DAYS * 86_400:
                program.unlink()
