"""How time and memory grow with the number of rows. Linux only; needs 4 GB of temporary disk.

python -m benchmarks.scaling
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Side

ROWS, FEATURES = 2_000_000, 256


def mapped_cka(folder, rows, call):
    from twinlens import compare, score

    x, y = (np.load(folder / name, mmap_mode="r")[:rows] for name in ("x.npy", "y.npy"))
    return (lambda: score(x, y)) if call == "score" else lambda: compare({"x": x, "y": y})


def read_csv(path):
    from twinlens import compare

    return lambda: compare({"x": path}, "cka", intervals=False, floors=False)


def paper_splits():
    from twinlens.lab.study.data import prepare
    from twinlens.lab.study.study_file import load_config

    return lambda: prepare(load_config("paper").task)


def case(title, prepare, *arguments):
    with Side(prepare, *arguments) as side:
        side.run()
    print(f"{title:56} {side.seconds[0]:7.2f} s {side.peak / 1e6:6.0f} MB", flush=True)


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
        np.savetxt(path := folder / "x.csv", rng.standard_normal((1000, 64)), "%.8g", ",")
        path.write_bytes(1000 * path.read_bytes())
        case("A CSV of 1,000,000 × 64, read and scored", read_csv, path)
    case("Sampling the paper's four splits", paper_splits)


if __name__ == "__main__":
    main()
