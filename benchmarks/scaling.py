"""How time and memory grow with the number of rows. Linux only; needs 4 GB of temporary disk.

    python benchmarks/scaling.py

Each case runs in a new process. Memory is the peak of what the process itself holds, which leaves
out the system's cache of mapped files.
"""

import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

ROWS, FEATURES = 2_000_000, 256


def watched(title, prepare, *arguments):
    work, process, peak = prepare(*arguments), psutil.Process(), 0
    thread, began = threading.Thread(target=work), time.perf_counter()
    thread.start()
    while thread.is_alive():
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        thread.join(0.01)
    print(f"{title:56} {time.perf_counter() - began:7.2f} s {peak / 1e6:6.0f} MB", flush=True)


def mapped_cka(folder, rows, call):
    from twinlens import compare, score

    x, y = (np.load(folder / name, mmap_mode="r")[:rows] for name in ("x.npy", "y.npy"))
    return (lambda: score(x, y)) if call == "score" else lambda: compare({"x": x, "y": y}, "cka")


def paper_splits():
    from twinlens.study.data import prepare
    from twinlens.study.study_file import load_config

    return lambda: prepare(load_config("paper").data)


def analysis(sentences):
    """Three seeds of width 32 on the paper's `unseen_depth`, with intervals and floors."""
    from twinlens.comparison import engine
    from twinlens.models.families import build
    from twinlens.study.compare import jobs_for
    from twinlens.study.evaluation import as_inputs
    from twinlens.study.network import Network
    from twinlens.study.study_file import load_config
    from twinlens.study.work import Compare

    config = load_config("paper", ["models.widths=[32]"])
    networks = {n: Network(n, 0, m.plan, build(m.plan, m.seed)) for n, m in config.members.items()}
    task = Compare(list(networks), "seeds", config.training.steps, "unseen_depth")
    inputs = as_inputs(networks[task.models[0]], config.data.language.unseen_depth(sentences))
    jobs = list(jobs_for(task, config, networks))
    return lambda: engine.run(networks, inputs, jobs, memory=4 * 10**9)


def case(*arguments):
    process = multiprocessing.get_context("spawn").Process(target=watched, args=arguments)
    process.start()
    process.join()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        for file in ("x.npy", "y.npy"):
            np.save(folder / file, rng.standard_normal((ROWS, FEATURES), np.float32))
        for call in ("score", "compare"):
            for rows in (ROWS // 10, ROWS):
                case(
                    f"CKA by {call}, {rows:,} × {FEATURES}, mapped", mapped_cka, folder, rows, call
                )
    case("Sampling the paper's four splits", paper_splits)
    for sentences in (500, 5000):
        case(f"Comparing three models on {sentences:,} sentences", analysis, sentences)


if __name__ == "__main__":
    main()
