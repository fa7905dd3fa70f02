"""Worker processes, and the handing out of jobs to them."""

import json
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from twinlens.errors import Failure
from twinlens.lab.runner.jobs import Job, from_message, to_message
from twinlens.lab.runner.machine import worker_environment
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.study_file import to_store
from twinlens.support.progress import Observer

SECONDS_TO_SAVE = 5


class _Worker:
    def __init__(self, index: int, folder: RunFolder, events: "Events", on_cpu: bool) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "twinlens.lab.runner.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=worker_environment(index, on_cpu=on_cpu),
            start_new_session=True,  # Ctrl-C goes to the parent alone, which passes it on
        )
        self.index = index
        self._reader = threading.Thread(target=self._read, args=(events,), daemon=True)
        self._reader.start()
        self.send({"folder": str(folder.path), "import_path": sys.path, **to_store(folder.config)})

    def send(self, message: dict[str, Any]) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # its death arrives as an event
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def _read(self, events: "Events") -> None:
        assert self.process.stdout is not None
        with self.process.stdout as answers:
            for line in answers:
                if line.endswith("\n"):
                    events.put((self, json.loads(line)))
        events.put((self, {"died": self.process.wait()}))

    def close(self, deadline: float) -> None:
        assert self.process.stdin is not None
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, deadline - time.monotonic()))
        self.process.kill()
        self._reader.join()
        with suppress(BrokenPipeError):
            self.process.stdin.close()


Events = queue.SimpleQueue[tuple[_Worker, dict[str, Any]]]


class Pool:
    """Workers last from one stage to the next, so each program is compiled once in each."""

    def __init__(
        self, folder: RunFolder, size: int, observer: Observer, *, on_cpu: bool = False
    ) -> None:
        """`on_cpu` keeps every worker's JAX off the card, which the fused step then has."""
        self.folder, self.size, self.observer, self.on_cpu = folder, size, observer, on_cpu
        self.failures: list[str] = []
        self._workers: dict[int, _Worker] = {}
        self._events: Events = queue.SimpleQueue()  # safe to use from a signal handler

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ask every worker to save and stop, and make sure that it does."""
        for worker in self._workers.values():
            worker.process.terminate()
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while self._workers:
            self._workers.popitem()[1].close(deadline)

    def run(self, title: str, jobs: Sequence[Job], head_start: Sequence[float] = ()) -> list[Any]:
        """Do the jobs, costliest first. One that fails joins `failures`, and the rest go on.

        `head_start` is the share of each that an earlier run did, for the estimate of time left.
        A job may name others for idle workers to do meanwhile. Any that fail, or are not begun by
        the end, are left to a later stage.
        """
        jobs, given = list(jobs), len(jobs)
        costs = [job.cost(self.folder.config) for job in jobs]
        shares, results = list(head_start or [0.0] * len(jobs)), [None] * len(jobs)
        waiting = sorted(range(len(jobs)), key=lambda i: -costs[i] * (1 - shares[i]))
        busy: dict[_Worker, int] = {}
        if jobs:
            self.observer.stage(title)
        while waiting or busy:
            while waiting and len(busy) < self.size:
                worker = self._free_worker(busy)
                busy[worker] = waiting.pop(0)
                worker.send(to_message(jobs[busy[worker]]))
            self._show(shares, costs, len(jobs) - len(waiting) - len(busy))

            worker, event = self._events.get()
            if "died" in event:
                self._workers.pop(worker.index).close(deadline=0)
            if worker not in busy:
                continue
            if "fatal" in event:
                raise Failure(event["fatal"])
            if "warning" in event:
                self.observer.warn(event["warning"])
            elif "meanwhile" in event:
                for message in event["meanwhile"]:
                    waiting.append(len(jobs))
                    jobs.append(from_message(message))
                    costs.append(0)
                    shares.append(0)
                    results.append(None)
            elif "progress" in event:
                shares[busy[worker]] = max(shares[busy[worker]], event["progress"])
            else:
                number = busy.pop(worker)
                shares[number], results[number] = 1, event.get("done")
                if "done" not in event and number < given:
                    self.failures.append(f"{jobs[number]} did not finish. {_why(event)}")
                if all(each >= given for each in (*waiting, *busy.values())):
                    waiting.clear()
        if jobs:
            self._show(shares, costs, len(jobs))
        return results

    def _free_worker(self, busy: dict[_Worker, int]) -> _Worker:
        index = min(set(range(self.size)) - {worker.index for worker in busy})
        if index not in self._workers:
            self._workers[index] = _Worker(index, self.folder, self._events, self.on_cpu)
        return self._workers[index]

    def _show(self, shares: list[float], costs: list[float], done: int) -> None:
        share = sum(part * cost for part, cost in zip(shares, costs, strict=True)) / sum(costs)
        share = 1 if done == len(costs) else min(share, 0.99)
        self.observer.advance(share, f"{done} of {len(costs)} done")


def _why(event: dict[str, Any]) -> str:
    if "failed" in event:
        return str(event["failed"])
    if event["died"] == -signal.SIGKILL:
        return "Its worker was killed, most likely for lack of memory: try fewer workers."
    return f"Its worker stopped with status {event['died']}."
