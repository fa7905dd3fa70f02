"""Running a study as Slurm jobs: an array to train, then the analysis, then the report."""

import io
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, Literal

from twinlens.errors import Failure, InputError
from twinlens.lab.analysis.plan import missing_comparisons
from twinlens.lab.runner import machine
from twinlens.lab.runner.engines import (
    Engine,
    choose_engine,
    fused_on_slurm,
    needs_training,
    note_engine,
    unfinished,
)
from twinlens.lab.runner.jobs import missing_scores, training
from twinlens.lab.runner.occupancy import locked, record_path
from twinlens.lab.runner.pool import Pool
from twinlens.lab.runner.run_study import analyse, note_environment, opened, train
from twinlens.lab.runner.signals import Stopped, stoppable
from twinlens.lab.study.folder import RunFolder
from twinlens.support.extras import require
from twinlens.support.files import write_json
from twinlens.support.progress import Observer

WARNING_SECONDS = 30
"""How long before its time runs out a job is told to save."""
MOST_REQUEUES = 1000

Stage = Literal["training", "fused training", "analysis", "report"]


class SlurmJob:
    """What one Slurm job does. submitit calls `checkpoint` when the job is about to be ended."""

    def __init__(self, path: Path, stage: Stage, models: Sequence[str] = ()) -> None:
        self.path, self.stage, self.models = path, stage, models
        self.import_path = [str(Path(entry).absolute()) for entry in sys.path]
        self._pool: Pool | None = None

    def __call__(self) -> None:
        """Slurm pre-empts with SIGTERM, which submitit ignores. `scancel` sends the same, so the
        job only saves and exits, and Slurm requeues it or not."""
        try:
            with stoppable([signal.SIGTERM]):
                self._work()
        except Stopped as stop:
            print("Saved, and stopped by Slurm.", file=sys.stderr)
            sys.exit(128 + stop.number)

    def _work(self) -> None:
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        folder, observer = RunFolder.open(self.path), Observer()
        if self.stage == "report":
            from twinlens.lab.report.results import finish

            with locked(self.path):
                note_environment(self.path, observer)
                print("\n".join(finish(folder)))
            return
        machine.leave_cards_to_workers()
        engine = choose_engine(folder) if self.stage == "fused training" else Engine()
        if engine.reason:
            observer.say(engine.reason)
        if self.stage == "fused training" and not engine.card and needs_training(folder):
            note_engine(self.path, {"engine": "jax"})
        on_cpu = bool(engine.card) or self.stage == "analysis"
        workers = machine.default_workers(on_cpu=on_cpu)
        with Pool(folder, workers, observer, on_cpu=on_cpu) as self._pool:
            if self.stage != "analysis":
                members = [folder.config.members[name] for name in self.models]
                train(self._pool, members, engine, stacked=folder.config.slurm.gpus > 0)
            else:
                analyse(self._pool)
        if self._pool.failures:
            raise Failure("\n".join(self._pool.failures))

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if self._pool:
            self._pool.close()
        return DelayedSubmission(SlurmJob(self.path, self.stage, self.models))


def submit(folder: RunFolder, observer: Observer) -> dict[str, str]:
    """Submit what the folder lacks. Gives each job's id, by what it does."""
    submitit = require("submitit", "slurm", "--slurm")
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("There is no sbatch here. Run on a login node, or leave out --slurm.")

    submitted: dict[str, str] = {}
    has_training = needs_training(folder)
    fused, reason = fused_on_slurm(folder.config) if has_training else (False, "")
    if reason:
        observer.say(reason)
    with opened(folder, observer):
        if has_training and not fused:
            note_engine(folder.path, {"engine": "jax"})
        path, name = folder.path.absolute(), f"twinlens-{secrets.token_hex(4)}"
        write_json(record_path(path), {"name": name})
        try:
            for title, jobs in _stages(RunFolder(path, folder.config), fused).items():
                executor = submitit.SlurmExecutor(path / "slurm", max_num_timeout=MOST_REQUEUES)
                executor.update_parameters(job_name=name, **_parameters(folder, jobs, submitted))
                with redirect_stderr(io.StringIO()):  # submitit prints a refusal, and raises it too
                    submitted[title] = executor.submit_array(jobs)[0].job_id.partition("_")[0]
        except submitit.core.utils.FailedJobError as error:
            subprocess.run(["scancel", f"--name={name}"], capture_output=True, check=False)
            reason = " ".join(str(error).replace("sbatch: error:", "").split())
            raise InputError(f"Slurm refused the job: {reason}. Check [slurm].") from None
    return submitted


def _stages(folder: RunFolder, fused: bool) -> dict[str, list[SlurmJob]]:
    models = unfinished(folder)
    if fused:
        jobs = [SlurmJob(folder.path, "fused training", [member.name for member in models])]
    else:
        stacks = training(models, stacked=folder.config.slurm.gpus > 0)
        jobs = [SlurmJob(folder.path, "training", stack.models) for stack in stacks]
    stages = {f"training of {len(models)}": jobs} if models else {}
    if models or missing_scores(folder) or missing_comparisons(folder):
        stages["analysis"] = [SlurmJob(folder.path, "analysis")]
    return stages | {"report": [SlurmJob(folder.path, "report")]}


def _parameters(folder: RunFolder, jobs: list[SlurmJob], earlier: dict[str, str]) -> dict[str, Any]:
    settings, stage = folder.config.slurm, jobs[0].stage
    wanted = {
        "partition": settings.partition,
        "account": settings.account,
        "time": settings.time,
        "mem": settings.memory,
        "cpus_per_task": settings.cpus,
        "gpus_per_node": settings.gpus if "training" in stage else 0,
        "signal_delay_s": WARNING_SECONDS,
        # After any ending, not only success: one lost model must not strand the others' report.
        "dependency": f"afterany:{list(earlier.values())[-1]}" if earlier else None,
        "additional_parameters": {"requeue": True},
    }
    return {name: value for name, value in wanted.items() if value}
