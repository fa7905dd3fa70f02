"""A worker process: it reads tasks from standard input and answers in lines of JSON.

The first line holds the folder and the settings. When standard input closes, the parent is gone
or finished, and the worker ends at once. Heavy imports wait until that watch is in place.
"""

import json
import os
import queue
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from twinlens.errors import Failure, InputError, explain_os_error
from twinlens.study.machine import start_jax
from twinlens.study.signals import Stopped


def _listen(inbox: "queue.Queue[dict[str, Any]]") -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            inbox.put(json.loads(line))
    os._exit(0)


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
    from twinlens.study.folder import RunFolder
    from twinlens.study.perform import Performer
    from twinlens.study.study_file import validate
    from twinlens.study.work import from_message

    context = inbox.get()
    sys.path += context["import_path"]
    performer = Performer(RunFolder(Path(context["folder"]), validate(context["config"])), tell)
    while True:
        task = from_message(inbox.get())
        try:
            tell(done=performer.perform(task))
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
