"""How many threads a computation may use."""

import os

import psutil


def threads() -> int:
    """One for each physical core that the process may use, unless OMP_NUM_THREADS says."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
