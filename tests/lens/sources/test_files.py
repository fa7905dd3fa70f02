"""One matrix, saved in every format and form, gives one score."""

import gzip
import json
import os
import pickle
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow
import pytest
import safetensors.numpy
import safetensors.torch
import scipy.io
import torch
from pyarrow import parquet

import twinlens as tl
from tests.command import twinlens
from tests.lens.measures.cases import related
from twinlens.lens.io import delimited, memmap
from twinlens.lens.io.columns import read_column
from twinlens.lens.notes import Notes
from twinlens.support.text import TextFile

X, Y = (np.round(each * 32) / 32 for each in related(rows=240, widths=(3, 4)))  # exact in bfloat16
IDS = [f"item {number}" for number in range(240)]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
EXPECTED = pytest.approx(tl.score(X, Y, "cka"), abs=1e-12)


def cka(x, y=Y, **options):
    if y is Y:  # which has no ids
        options["ignore_column"] = "ids"
    (value,) = tl.compare({"x": tl.subject(x, **options), "y": y}, "cka", intervals=False).table[
        "value"
    ]
    return value


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("model/h", data=X, **options)


def matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["h"] = X.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


BINARY = {
    "x.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f4"))),
    "x.npz": lambda path: np.savez(path, h=np.asfortranarray(X)),
    "packed.npz": lambda path: np.savez_compressed(path, h=X, ids=IDS),
    "x.safetensors": lambda path: safetensors.numpy.save_file({"h": X}, path),
    "bf16.safetensors": lambda path: safetensors.torch.save_file(
        {"h": torch.tensor(X).bfloat16()}, path
    ),
    "x.pt": lambda path: torch.save(torch.tensor(X), path),
    "nested.pth": lambda path: torch.save({"hidden": [torch.tensor(X).half()]}, path),
    "x.mat": lambda path: scipy.io.savemat(path, {"h": X}, do_compression=True),
    "v73.mat": matlab_73,
    "x.h5": hdf5,
    "packed.hdf5": lambda path: hdf5(path, compression="gzip"),
    "x.parquet": FRAME.to_parquet,
    "indexed.parquet": FRAME.set_axis(IDS).to_parquet,
    "lists.parquet": pd.DataFrame({"id": range(240), "embedding": list(X)}).to_parquet,
    "arrow.parquet": lambda path: parquet.write_table(pyarrow.table(dict(FRAME)), path),
    "x.csv.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_csv().encode())),
    "savetxt.txt": lambda path: np.savetxt(path, X, header="made by a script"),
}


@pytest.mark.parametrize("name", BINARY)
def test_every_format(tmp_path, name):
    BINARY[name](path := tmp_path / name)
    assert cka(path) == EXPECTED


@pytest.mark.parametrize("name", [name for name in BINARY if not name.endswith("txt")])
def test_a_cut_or_empty_file_is_named(tmp_path, name):
    BINARY[name](path := tmp_path / name)
    for length, message in ((path.stat().st_size * 2 // 3, "is cut or damaged"), (0, "is empty")):
        os.truncate(path, length)
        with pytest.raises(tl.InputError, match=f"{name} {message}"):
            cka(path)


LAYOUTS = {
    "bare": lambda **style: FRAME.to_csv(header=False, index=False, **style),
    "header": lambda **style: FRAME.to_csv(index=False, **style),
    "numbered header": lambda **style: pd.DataFrame(X).to_csv(index=False, **style),
    "from 0": lambda **style: FRAME.to_csv(header=False, **style),
    "from 1": lambda **style: FRAME.set_axis(range(1, 241)).to_csv(header=False, **style),
    "text ids": lambda **style: FRAME.set_axis(IDS).to_csv(header=False, **style),
    "named id": lambda **style: FRAME.assign(sample_id=7 * np.arange(240)).to_csv(
        index=False, **style
    ),
    "R": lambda **style: FRAME.set_axis(IDS).to_csv(index_label=False, quoting=2, **style),
    "title": lambda **style: (
        "Layer 3, run 2\n# 240 rows\n\n" + FRAME.to_csv(index_label="id", **style)
    ),
    "units": lambda **style: pd.concat(
        [pd.DataFrame("-", [""], FRAME.columns), FRAME.set_axis(IDS)]
    ).to_csv(index_label="id", sep=";"),
    "blank rows": lambda **style: FRAME.to_csv(index=False, **style).replace("\n", "\n\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("sep", ",;\t ")
def test_every_dialect(tmp_path, layout, sep, decimal):
    (path := tmp_path / "x.csv").write_text(LAYOUTS[layout](sep=sep, decimal=decimal))
    assert cka(path) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_every_encoding(tmp_path, encoding, line_end):
    text = FRAME.rename(columns={"a": "unité"}).to_csv(lineterminator=line_end)
    (path := tmp_path / "x.csv").write_bytes(text.encode(encoding))
    assert cka(path, encoding=encoding) == EXPECTED
    if encoding == "utf-16-be":  # which has no mark
        with pytest.raises(tl.InputError, match="--encoding"):
            cka(path)
    else:
        assert cka(path) == EXPECTED


def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path):
    whole = np.random.default_rng(0).integers(1, 10, (240, 2))
    (path := tmp_path / "x.csv").write_text("".join(f"{a},{b}\n" for a, b in whole))
    with pytest.raises(tl.InputError, match=r"two ways.*--decimal"):
        cka(path)
    assert cka(path, decimal=".", header=False) == pytest.approx(cka(whole))
    assert cka(path, decimal=",") == pytest.approx(cka(whole @ [1, 0.1]))

    pd.DataFrame(whole).to_csv(path, sep=";", index=False)
    with pytest.raises(tl.InputError, match="--header or --no-header"):
        cka(path)
    assert cka(path, header=True) == pytest.approx(cka(whole))


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        (200, "1.5,2.5", "line 200 has 2 values, where other lines have 3"),
        (1, "1.5,2.5", "line 1 has 2 values"),
        (1, "1.5,,2.5", "line 1, column 2: '' is not a number"),
        (9, "NA,1.5,2.5", "line 9, column 1: 'NA' is not a number"),
    ],
)
def test_a_bad_line_is_never_skipped(tmp_path, line, text, message):
    lines = LAYOUTS["bare"]().splitlines()
    lines[line - 1] = text
    (path := tmp_path / "x.csv").write_text("\n".join(lines))
    with pytest.raises(tl.InputError, match=message):
        cka(path)


@pytest.mark.parametrize("ids", [IDS, list(range(240))], ids=["text", "numbers"])
def test_files_with_the_same_ids_in_another_order_are_aligned(tmp_path, ids):
    order = np.random.default_rng(0).permutation(240)
    FRAME.set_axis(ids).to_csv(tmp_path / "x.csv", header=False)
    np.savez(tmp_path / "y.npz", h=Y[order], id=np.array(ids)[order])
    assert cka(tmp_path / "x.csv", tmp_path / "y.npz") == EXPECTED
    assert cka(tmp_path / "y.npz", tmp_path / "x.csv") == EXPECTED


def test_a_pickle_is_refused_without_being_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([Trap()]))
    np.savez(tmp_path / "x.npz", h=np.array([Trap()]))
    for name in ("x.pkl", "disguised.npy"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(tl.InputError, match="could run code"):
            cka(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["packed.npz", "x.mat", "packed.hdf5", "x.parquet", "x.csv.gz"])
def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    BINARY[name](path := tmp_path / name)
    monkeypatch.setattr(memmap, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(tl.InputError, match="the limit is 1 kB"):
        cka(path)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("x.h5", "h5py", "formats"), ("x.pt", "torch", "torch")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    BINARY[name](path := tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tl.InputError, match=f"needs {module}, which comes with the {extra} extra"):
        cka(path)


def test_feature_maps_are_flattened_or_pooled():
    x, y = (
        np.random.default_rng(0).standard_normal(shape) for shape in ((80, 3, 4, 4), (80, 5, 2, 2))
    )
    pooled = tl.compare({"x": x, "y": y}, "cka", pool="mean").table["value"][0]
    assert pooled == pytest.approx(tl.score(x.mean(axis=(2, 3)), y.mean(axis=(2, 3)), "cka"))
    with pytest.raises(tl.InputError, match="by position"):
        tl.compare({"x": x, "y": y}, pool="positions")


@pytest.mark.heavy
@pytest.mark.slow
def test_the_command_on_folders_with_labels_and_groups(tmp_path):
    labels, groups = X.argmax(axis=1), np.arange(240) // 4
    for name, logits in (("[red]a", X), ("b", Y[:, :3])):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "layer10.npy", logits**2)
        np.savetxt(tmp_path / name / "layer2.csv", logits, delimiter=";")
        np.save(tmp_path / name / "logits.npy", logits)
    pd.Series(labels, name="label").to_csv(tmp_path / "labels.csv", index=False)
    (tmp_path / "groups.txt").write_text("".join(f"doc {group}\n" for group in groups))
    command = ["compare", "[red]a", "b", "--labels", "labels.csv", "--groups", "groups.txt"]
    command += ["--measure", "accuracy_gap", "--measure", "mutual_knn:k=5"]

    rows = json.loads(twinlens(*command, "--json", cwd=tmp_path).stdout)
    assert [row["component_a"] for row in rows] == ["layer2"] * 2 + ["layer10"] * 2 + ["logits"]
    assert rows[0]["value"] == pytest.approx(tl.score(X, Y[:, :3], "mutual_knn", k=5))
    assert rows[0]["low"] is None
    direct = tl.compare({"a": X, "b": Y[:, :3]}, "accuracy_gap", labels=labels, groups=groups)
    assert rows[-1]["low"] == pytest.approx(direct.table["low"][0])

    shown = twinlens(*command, "--out", "out", cwd=tmp_path).stdout
    assert "[red]a/layer2" in shown
    assert "By accuracy_gap, the outputs of [red]a and b" in shown
    worst = tl.load(tmp_path / "out").disagreements.iloc[0]
    first, second, every = X.argmax(axis=1), Y[:, :3].argmax(axis=1), np.arange(240)
    gaps = X[every, first] - X[every, second] + Y[every, second] - Y[every, first]
    assert (worst["example"], worst["gap"]) == (gaps.argmax(), gaps.max())
    assert "Check the path" in twinlens("compare", "b", "absent.npy", status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize("cell", ["", "NaN", "#DIV/0!", "about 3"])
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_bad_first_row_is_not_taken_for_a_title(tmp_path, cell, with_ids):
    frame = FRAME.astype(object).set_axis(IDS)
    frame.iloc[0, 0] = cell
    frame.to_csv(path := tmp_path / "x.csv", index=with_ids)
    with pytest.raises(tl.InputError, match=r"line 2, column .* is not a number"):
        cka(path)


def test_a_padded_title_is_not_a_header_and_a_total_is_not_an_example(tmp_path):
    (path := tmp_path / "x.csv").write_text("My run,,\n" + LAYOUTS["bare"]())
    assert cka(path) == EXPECTED
    path.write_text(LAYOUTS["text ids"]() + "Total,1.5,2.5,3.5\n")
    with pytest.raises(tl.InputError, match="ends with a row called 'Total'"):
        cka(path)


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1",
        "0\n2\n0\n1",
        "My run\n\nlabel\n2.0\n0\n1E+00",
        "sep=;\nlabel;\n2;\n0;\n1;",
        "y,id\n2,a\n0,b\n1,c",
    ],
)
def test_a_file_of_labels_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "labels.csv").write_text(text)
    assert list(read_column(TextFile(path), 3, Notes())) == [2, 0, 1]
    with pytest.raises(tl.InputError, match="Give one for each of 9 rows"):
        read_column(TextFile(path), 9, Notes())


def test_ids_that_disagree_are_never_passed_over(tmp_path):
    def compared(first, second, **options):
        for name, x, ids in (("x", X, first), ("y", Y, second)):
            np.savez(tmp_path / name, h=x, **({} if ids is None else {"ids": ids}))
        return cka(tmp_path / "x.npz", tl.subject(tmp_path / "y.npz", **options), **options)

    counted, shuffled = np.arange(240), np.random.default_rng(0).permutation(240)
    assert compared(counted, counted + 1) == compared(None, counted) == EXPECTED
    for pair in ((counted, shuffled + 1), (counted, IDS), (None, shuffled), (IDS, shuffled)):
        for first, second in (pair, pair[::-1]):
            with pytest.raises(tl.InputError, match="--ignore-column ids"):
                compared(first, second)
            assert compared(first, second, ignore_column="ids") == EXPECTED


def test_a_file_of_many_pieces(tmp_path, monkeypatch):
    """Line breaks in ids fall across the pieces' edges, and one piece holds a comment."""
    monkeypatch.setattr(delimited, "_VALUES_AT_ONCE", 1)
    x = np.random.default_rng(0).standard_normal((900, 3))
    frame = pd.DataFrame(x, [f"item\n{n}\nof 900" for n in range(900)]).add_prefix("u")
    text = "Title\n\n" + frame[:500].to_csv() + "# half way\n" + frame[500:].to_csv(header=False)
    (path := tmp_path / "x.csv").write_text(text)
    assert cka(path, frame[::-1]) == pytest.approx(1)
    assert np.array_equal(tl.capture(path)["activations"], x)
    path.write_text(text + "last,1.5,oops,2.5\n")
    with pytest.raises(tl.InputError, match="line 2705, column 3: 'oops'"):
        tl.capture(path)


def test_a_header_of_unit_numbers_over_counts_of_their_size_is_asked_about(tmp_path):
    counts = np.random.default_rng(0).poisson(4, (240, 3))
    pd.DataFrame(counts, columns=[2, 5, 7]).to_csv(path := tmp_path / "x.csv", index=False)
    with pytest.raises(tl.InputError, match="--header or --no-header"):
        tl.capture(path)
    assert np.array_equal(tl.capture(tl.subject(path, header=True))["activations"], counts)
