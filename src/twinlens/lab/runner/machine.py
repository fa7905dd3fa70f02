"""Sharing out this machine: one single-threaded worker for each core, or one for each GPU.

The models are too small for threads to help. One thread also adds in one order, which is why the
results do not depend on the number of workers.
"""

import os
import shutil
import subprocess
from contextlib import suppress
from importlib.util import find_spec

import psutil

_ONE_THREAD = (
    *("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    "VECLIB_MAXIMUM_THREADS",
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus() -> list[str]:
    """The NVIDIA devices that this process may use, if JAX is installed with support for them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not find_spec("jax_plugins"):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [device for device in visible.split(",") if device.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


def default_workers() -> int:
    return len(gpus()) or cores()


def worker_environment(index: int) -> dict[str, str]:
    """These are read when a library loads, so they are set before the worker starts."""
    settings = dict.fromkeys(_ONE_THREAD, "1")
    # glibc would hand each step's scratch memory back to the system, and fault it in again.
    # Raising its threshold for mapped blocks is not enough: width 256 needs more than the highest.
    settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**28)}
    settings |= {"MALLOC_ARENA_MAX": "2"}
    if devices := gpus():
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
