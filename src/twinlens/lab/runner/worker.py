"""A worker process: it reads jobs from standard input and answers in lines of JSON.

The first line holds the folder and the settings. When standard input closes, the parent is gone
or finished, and the worker ends at once. Heavy imports wait until that watch is in place.
"""

import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from twinlens.errors import Failure, InputError, explain_os_error
from twinlens.lab.runner.machine import keep_compiled_programs, start_jax
from twinlens.lab.runner.signals import Stopped


def _listen(inbox: "queue.Queue[dict[str, Any]]") -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            inbox.put(json.loads(line))
    os._exit(0)


def perform(job: Any, folder: Any, tell: Callable[..., None]) -> Any:
    from twinlens.lab.analysis.compare import compare
    from twinlens.lab.runner import jobs, scoring, train
    from twinlens.lab.runner.estimates import trial

    if isinstance(job, jobs.Trial):
        return trial.trial(folder, job.model, with_training=job.with_training)
    if isinstance(job, jobs.FusedTrial):
        return trial.fused_step(folder, job.device)
    if isinstance(job, jobs.Train):
        members = [folder.config.members[name] for name in job.models]
        runs = [train.ModelRun(folder, each, lambda text: tell(warning=text)) for each in members]
        return train.finish(runs, lambda share: tell(progress=share))
    if isinstance(job, jobs.TrainFused):
        return _train_fused(job, folder, tell)
    if isinstance(job, jobs.Score):
        return scoring.score(folder, folder.config.members[job.model], job.step)
    if isinstance(job, jobs.Answer):
        return scoring.answer(folder, folder.config.members[job.model], job.split)
    return compare(job, folder, folder.splits)


def _train_fused(job: Any, folder: Any, tell: Callable[..., None]) -> None:
    from twinlens.lab.runner import engines, jobs, train_fused

    used = engines.fused_record(job.card)

    def record(error: float) -> None:
        engines.note_engine(folder.path, {**used, "gradient_error": float(f"{error:.2g}")})

    try:
        train_fused.finish(
            folder,
            [folder.config.members[name] for name in job.models],
            job.device,
            checked_before=engines.was_last(folder.path, used),
            on_checked=record,
            on_progress=lambda share: tell(progress=share),
            on_checkpoint=lambda step: tell(
                meanwhile=[jobs.to_message(each) for each in jobs.meanwhile(folder, step)]
            ),
            on_warning=lambda text: tell(warning=text),
        )
    except Failure as error:  # it holds every model, so nothing is left to go on with
        if folder.config.training.engine == "auto":  # but for JAX
            raise
        tell(fatal=str(error))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library or a user's measure prints must not reach the parent
    inbox: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()

    def tell(**event: Any) -> None:
        try:
            print(json.dumps(event), file=answers)
        except BrokenPipeError:
            os._exit(0)

    start_jax()
    keep_compiled_programs()
    from twinlens.lab.runner.jobs import from_message
    from twinlens.lab.study.folder import RunFolder
    from twinlens.lab.study.study_file import stored_config

    context = inbox.get()
    sys.path += context["import_path"]
    folder = RunFolder(Path(context["folder"]), stored_config(context, trust_code=True))
    while True:
        job = from_message(inbox.get())
        try:
            tell(done=perform(job, folder, tell))
        except Stopped:
            os._exit(0)
        except OSError as error:
            tell(fatal=explain_os_error(error))
        except (InputError, Failure) as error:
            tell(failed=str(error))
        except MemoryError:
            tell(failed="It ran out of memory. Use fewer workers.")
        except Exception:
            tell(failed=traceback.format_exc())


if __name__ == "__main__":
    main()
