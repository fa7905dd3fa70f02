"""Timing one side of a contest in processes of its own. Linux only.

A side is a function that prepares some work and returns it as a function. The processes stay
alive, so that the sides can take turns without preparing again.
"""

import multiprocessing
import os
import threading
import time
from unittest.mock import patch

import psutil

from twinlens.lab.runner.machine import cores, worker_environment


def _held(process):
    """What the process itself holds, which leaves out the system's cache of mapped files."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def _serve(pipe, prepare, arguments):
    began = time.perf_counter()
    work = prepare(*arguments)
    pipe.send(time.perf_counter() - began)
    while pipe.recv():
        began = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - began
        pipe.send((seconds, result if isinstance(result, list | float) else None))


class Side:
    def __init__(self, prepare, *arguments, each_core=False):
        """With `each_core`, there is one single-threaded copy for each core."""
        self.seconds, self.results, self.peak = [], [], 0
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("spawn")
        for environment in map(worker_environment, range(cores())) if each_core else [{}]:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, prepare, arguments), daemon=True)
            with patch.dict(os.environ, environment):
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(psutil.Process(process.pid))
        self.preparing = max(pipe.recv() for pipe in self._pipes)
        self.ready = sum(map(_held, self._processes))

    def run(self):
        """Copies that run together share the time: two that take a second each count as a half."""
        done = threading.Event()

        def watch():
            while not done.wait(0.02):
                self.peak = max(self.peak, sum(map(_held, self._processes)))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        for pipe in self._pipes:
            pipe.send(True)
        answers = [pipe.recv() for pipe in self._pipes]
        done.set()
        watcher.join()
        self.seconds.append(1 / sum(1 / seconds for seconds, _ in answers))
        self.results.append(answers[0][1])

    @property
    def extra(self):
        """The most memory that the work took, beyond what preparing it did."""
        return max(0, self.peak - self.ready)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self._processes:
            process.kill()


def best_layout(prepare, *arguments):
    """Try one process for each core, and one with threads, and keep the faster."""
    sides = []
    for each_core in (True, False):
        sides.append(Side(prepare, *arguments, each_core=each_core))
        sides[-1].layout = "processes" if each_core else "threads"
        sides[-1].run()
    faster, slower = sorted(sides, key=lambda side: side.seconds[0])
    slower.close()
    return faster


def spread(values, digits=1):
    """The median, then the least and the greatest."""
    ordered = sorted(values)
    median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
    return f"{median:.{digits}f} ({ordered[0]:.{digits}f}–{ordered[-1]:.{digits}f})"
