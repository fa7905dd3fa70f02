"""What reading costs: a long CSV, a wide one, and trying two models. Linux only.

python -m benchmarks.reading
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.comparison import language_models
from benchmarks.scaling import case


def save(path, rows, features):
    """A thousand rows over and over, since writing numbers is slower than reading them."""
    values = np.random.default_rng(0).standard_normal((1000, features))
    np.savetxt(path, values, fmt="%.8g", delimiter=",")
    block = path.read_bytes()
    with path.open("ab") as file:
        file.writelines(block for _ in range(rows // 1000 - 1))


def compared_with_itself(path):
    from twinlens import compare

    return lambda: compare({"x": path}, "cka", intervals=False, floors=False)


def share_of_probing():
    from twinlens.lens.sources.models.probe import Probe

    spent, probe = [], Probe.__init__

    def timed(*arguments):
        began = time.perf_counter()
        probe(*arguments)
        spent.append(time.perf_counter() - began)

    Probe.__init__, work = timed, language_models("twinlens")
    began = time.perf_counter()
    work()
    whole = time.perf_counter() - began
    print(f"Trying the two GPT-2s: {sum(spent):.2f} s of {whole:.1f} s")


def main():
    with tempfile.TemporaryDirectory() as name:
        for rows, features in ((100_000, 64), (1_000_000, 64), (1000, 5000)):
            save(path := Path(name) / "x.csv", rows, features)
            case(f"A CSV of {rows:,} × {features:,}", compared_with_itself, path)
    share_of_probing()


if __name__ == "__main__":
    main()
