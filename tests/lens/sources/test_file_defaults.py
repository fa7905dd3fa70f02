"""With no options, an ordinary file or array gives the right number, or else a question."""

import csv

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import scipy.io
import torch
from PIL import Image
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

import twinlens as tl
from twinlens.lens.io.images import open_image
from twinlens.lens.io.texts import read_texts
from twinlens.lens.notes import Notes
from twinlens.support.text import TextFile

ROWS = 200
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, ROWS, 6))
ORDER = RNG.permutation(ROWS)
IDS = np.array([f"item{n}" for n in range(ROWS)])
ANIMALS = np.array(["cat", "dog", "red fox"])
FIRST, SECOND = RNG.integers(0, 3, (2, ROWS))


def value(subjects, measure="cka", **options):
    return tl.compare(subjects, measure, intervals=False, **options).table["value"].item()


def rows_of(subject):
    (rows,) = tl.capture(subject).values()
    return rows


WIDE = RNG.standard_normal((ROWS, 3000))
CLEAN = {
    "sparse": np.maximum(WIDE - 2, 0).round(1),
    "clipped": np.clip(20 * WIDE - 20, 0, 6),
    "counts": RNG.poisson(np.geomspace(0.1, 500, 50), (ROWS, 50)),
    "once bfloat16": torch.tensor(X + 900 * np.eye(6)[2]).bfloat16().float().numpy(),
    "curves": np.tanh(np.linspace(-1, 1, ROWS)[:, None] * WIDE[0]),
    "one-hot": np.eye(ROWS),
}


@pytest.mark.parametrize("name", CLEAN)
def test_ordinary_activations_raise_no_question(name):
    assert np.array_equal(rows_of(CLEAN[name]), CLEAN[name])


def test_a_shuffled_frame_is_matched_by_id_and_never_by_position():
    shuffled = pd.DataFrame(X).iloc[ORDER]
    with pytest.raises(tl.InputError, match="but a/activations has none"):
        value({"a": X, "b": shuffled})
    assert value({"a": X, "b": pd.DataFrame(X)}) == pytest.approx(1)
    result = tl.compare({"a": pd.DataFrame(X), "b": shuffled}, "cka")
    assert result.table["value"].item() == pytest.approx(1)
    assert "rows put in the order of a/activations, by id" in result.readings["b"]


def test_labels_need_ids_where_the_subjects_are_in_different_orders():
    a, b = pd.DataFrame(X[:, :3], IDS), pd.DataFrame(Y[:, :3], IDS).iloc[ORDER]
    for labels in (FIRST, pd.Series(FIRST)):
        with pytest.raises(tl.InputError, match="labels has no ids"):
            value({"a": a, "b": b}, "accuracy_gap", labels=labels)
    right = value({"a": X[:, :3], "b": Y[:, :3]}, "accuracy_gap", labels=FIRST)
    labels = pd.Series(FIRST, IDS).iloc[::-1]
    assert value({"a": a, "b": b}, "accuracy_gap", labels=labels) == pytest.approx(right)


def test_labels_need_names_where_the_classes_are_in_different_orders():
    a = pd.DataFrame(X[:, :3], columns=ANIMALS)
    subjects = {"a": a, "b": a.iloc[:, ::-1]}
    with pytest.raises(tl.InputError, match="Give the classes' names"):
        value(subjects, "accuracy_gap", labels=FIRST)
    assert value(subjects, "accuracy_gap", labels=ANIMALS[FIRST]) == 0


def test_classes_with_no_name_in_common_are_asked_about():
    def agreement(*sides):
        subjects = {n: tl.subject(x, outputs="classes") for n, x in enumerate(sides)}
        return value(subjects, "same_prediction")

    with pytest.raises(tl.InputError, match="Name the classes alike"):
        agreement(ANIMALS[FIRST], FIRST)
    assert agreement(np.full(ROWS, 7), FIRST) == 0


@pytest.mark.parametrize("filler", [0, -100, np.nan])
@pytest.mark.parametrize("side", [1, -1], ids=["right", "left"])
def test_positions_of_filler_are_padding(filler, side):
    states, lengths = RNG.standard_normal((ROWS, 7, 4)) + 3, RNG.integers(1, 7, ROWS)
    real = (np.arange(7) < lengths[:, None])[:, ::side]
    padded = np.where(real[..., None], states, filler)
    alone = [x[own] for x, own in zip(states, real, strict=True)]
    for pool, right in {
        "mean": [x.mean(axis=0) for x in alone],
        "first": [x[0] for x in alone],
        "last": [x[-1] for x in alone],
        "flatten": [np.pad(x.ravel(), (0, 28 - x.size)) for x in alone],
    }.items():
        captured = tl.capture(tl.subject(padded, pool=pool))
        np.testing.assert_allclose(captured["activations"], right)
        assert f"filled with {filler:g}" in captured.reading


def test_black_margins_and_silent_units_are_not_padding():
    pictures = np.zeros((ROWS, 8, 6))
    pictures[np.arange(ROWS), 1 + FIRST] = X
    silent = np.maximum(RNG.standard_normal((ROWS, 8, 2)), 0)
    for x in (pictures, silent):
        np.testing.assert_allclose(rows_of(tl.subject(x, pool="mean")), x.mean(axis=1))


def save_matlab_73(path, table, names):
    def add(name, data, kind):
        item = file.create_dataset(name, data=data)
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    def characters(text):
        return np.array([[ord(each)] for each in text], "u2")

    with h5py.File(path, "w", userblock_size=512) as file:
        add("about", characters("a note"), "char")
        cells = [add(f"#refs#/{name}", characters(name), "char").ref for name in names]
        add("items", np.array([cells], h5py.ref_dtype), "cell")
        add("table", table[:, None], "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


NAMED_TABLES = {
    "x.npz": lambda path, table, names: np.savez(path, d=table, items=names),
    "char.mat": lambda path, table, names: scipy.io.savemat(path, {"s": names, "d": table}),
    "cell.mat": lambda path, table, names: scipy.io.savemat(
        path, {"s": names.astype(object), "d": table}
    ),
    "v73.mat": save_matlab_73,
}


@pytest.mark.parametrize("name", NAMED_TABLES)
def test_names_saved_beside_a_table_are_its_ids(tmp_path, name):
    NAMED_TABLES[name](tmp_path / name, pdist(X[ORDER]), IDS[ORDER])
    subjects = {"a": pd.DataFrame(X, IDS), "b": tl.subject(tmp_path / name, kind="distances")}
    right = spearmanr(pdist(X, "correlation"), pdist(X)).statistic
    assert value(subjects, "rsa") == pytest.approx(right)


@pytest.mark.parametrize("name", ["x.vec", "x.txt"])
@pytest.mark.parametrize("start", [0, 150])
def test_word_vectors_have_no_quoting(tmp_path, name, start):
    words = list(IDS)
    words[start : start + 8] = ['"well', '"', "#", 'so"', '"both"', "1,5", '"a"b', "%"]
    lines = [" ".join([word, *map(str, row), "\n"]) for word, row in zip(words, X, strict=True)]
    (tmp_path / name).write_text(f"{ROWS} 6\n" + "".join(lines))
    assert np.array_equal(rows_of(tmp_path / name), X)


PREDICTIONS = {
    "header.txt": lambda d, path: d.to_csv(path, index=False),
    "index.csv": lambda d, path: d.to_csv(path),
    "bare.tsv": lambda d, path: d.to_csv(path, sep="\t", index=False, header=False),
    "turned.csv": lambda d, path: d.iloc[:, ::-1].to_csv(path, sep=";", index=False),
    "x.parquet": lambda d, path: d.to_parquet(path),
}


@pytest.mark.parametrize("name", PREDICTIONS)
@pytest.mark.parametrize("classes", [ANIMALS, np.arange(3)], ids=["words", "numbers"])
def test_predictions_beside_ids(tmp_path, name, classes):
    first = pd.DataFrame({"pair": IDS, "answer": classes[FIRST]})
    second = first.assign(answer=classes[SECOND]).iloc[ORDER].reset_index(drop=True)
    PREDICTIONS[name](second, tmp_path / name)
    sides = {"a": first, "b": tmp_path / name}
    subjects = {side: tl.subject(x, outputs="classes") for side, x in sides.items()}
    assert value(subjects, "same_prediction") == pytest.approx(np.mean(FIRST == SECOND))


def test_predictions_that_can_be_read_in_two_ways_are_asked_about(tmp_path):
    def agreement(**options):
        sides = {"a": tl.subject(path, **options), "b": ANIMALS[FIRST]}
        subjects = {side: tl.subject(x, outputs="classes") for side, x in sides.items()}
        return value(subjects, "same_prediction")

    frame = pd.DataFrame({"truth": ANIMALS[SECOND], "answer": ANIMALS[FIRST]})
    frame.to_csv(path := tmp_path / "x.csv", index=False)
    with pytest.raises(tl.InputError, match="Pass --feature-column"):
        agreement()
    assert agreement(feature_column="answer") == 1
    frame["answer"].to_csv(path, index=False)
    with pytest.raises(tl.InputError, match="--header or --no-header"):
        agreement()
    assert agreement(header=True) == 1


LABELS = {
    "series": pd.Series(FIRST),
    "named": pd.Series(FIRST, name="digit"),
    "words": pd.Series(ANIMALS[FIRST], name="species"),
    "unnamed words": pd.Series(ANIMALS[FIRST]),
    "with ids": pd.DataFrame({"image": IDS, "label": FIRST}),
    "filtered": pd.Series(FIRST, 3 * np.arange(ROWS), name="label"),
}


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_labels_as_pandas_writes_them(tmp_path, name, quoting):
    LABELS[name].to_csv(path := tmp_path / "labels.csv", quoting=quoting)
    subjects = {n: pd.DataFrame(x[:, :3], columns=ANIMALS) for n, x in {"a": X, "b": Y}.items()}
    right = abs(np.mean(X[:, :3].argmax(1) == FIRST) - np.mean(Y[:, :3].argmax(1) == FIRST))
    assert value(subjects, "accuracy_gap", labels=path) == pytest.approx(right)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("heading", ["text", "review", 0])
@pytest.mark.parametrize("ending", ["csv", "tsv"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Dear Sam,\nthank you", "Yes, do", "Oh, no"],
        ["one\n\ntwo", 'she said "go"', "a; b"],
        ["the cat", "a dog", "some fish"],
    ],
)
def test_a_table_with_one_column_of_texts(tmp_path, texts, ending, heading, index):
    path, separator = tmp_path / f"x.{ending}", "," if ending == "csv" else "\t"
    pd.DataFrame({heading: texts}).to_csv(path, sep=separator, index=index)
    assert read_texts(TextFile(path), None, Notes()) == texts


def test_texts_come_from_lines_csv_or_json(tmp_path):
    texts = ['She said "no; never", twice.', "# One, two", "Déjà vu, again"]
    frame = pd.DataFrame({"id": [1, 2, 3], "review": texts})
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(texts).encode())
    frame.to_csv(tmp_path / "b.csv", index=False)
    frame.to_csv(tmp_path / "c.csv", sep=";", encoding="utf-16")
    frame[["review"]].to_csv(tmp_path / "d.csv", index=False)
    frame.to_json(tmp_path / "e.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "f.json", orient="records", indent=2)
    for path in tmp_path.iterdir():
        column = None if path.suffix == ".txt" else "review"
        assert read_texts(TextFile(path), column, Notes()) == texts, path
    with pytest.raises(tl.InputError, match="Pass --column: id, review"):
        read_texts(TextFile(tmp_path / "b.csv"), None, Notes())


def test_texts_saved_without_quoting_are_read_as_written_or_there_is_a_message(tmp_path):
    def read(content):
        (path := tmp_path / "x.tsv").write_text(content)
        return read_texts(TextFile(path), None, Notes())

    assert read('text\ty\n"Hi," he said\t1\nno\t0\n') == ['"Hi," he said', "no"]
    assert read('text\ty\n"the cat\t1\nsat on "a"\t0\n') == ['"the cat', 'sat on "a"']
    assert read("text\nWell, yes\nOh, no\n") == ["Well, yes", "Oh, no"]
    with pytest.raises(tl.InputError, match="would join several lines"):
        read('text\ty\n"the cat\t1\na dog"\t0\nfar\t1\n')
    with pytest.raises(tl.InputError, match="differ in their numbers of cells"):
        read("text\ty\nthe\tcat\t1\na dog\t0\n")


def test_a_first_text_is_not_taken_for_a_header(tmp_path):
    (path := tmp_path / "x.csv").write_text("the cat\na dog\nsome fish\n")
    with pytest.raises(tl.InputError, match="no header"):
        read_texts(TextFile(path), None, Notes())


def test_letters_of_an_unknown_code_page_are_asked_about(tmp_path):
    (path := tmp_path / "x.txt").write_bytes("Dzień dobry".encode("cp1250"))
    with pytest.raises(tl.InputError, match="--encoding"):
        read_texts(TextFile(path), None, Notes())
    assert read_texts(TextFile(path, "cp1250"), None, Notes()) == ["Dzień dobry"]
    path.write_bytes("“Hello…”".encode("cp1250"))
    assert read_texts(TextFile(path), None, Notes()) == ["“Hello…”"]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_picture_is_upright_and_on_white_whether_opened_or_not(tmp_path, mode):
    drawing, tag = Image.new("RGBA", (3, 2)), Image.Exif()
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    tag[0x0112] = 6  # to be turned a quarter clockwise
    drawing.convert(mode).save(path := tmp_path / "x.png", exif=tag)
    with Image.open(path) as opened:
        for given in (path, opened, open_image(path)):
            pixels = np.asarray(open_image(given))
            assert pixels[..., 0].tolist() == [[255, 0], [255, 255], [255, 255]]


def test_weights_are_not_activations(tmp_path):
    weights = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).state_dict()
    checkpoint = {"epoch": 3, "model": weights}
    torch.save(checkpoint, tmp_path / "x.pt")
    safetensors.torch.save_file(weights, tmp_path / "x.safetensors")
    for given in (weights, checkpoint, torch.nn.GRU(4, 4).state_dict(), *tmp_path.iterdir()):
        with pytest.raises(tl.InputError, match=r"holds a model's weights.*load_state_dict"):
            tl.compare({"a": given, "b": given})


def test_several_columns_of_lists_are_asked_about(tmp_path):
    pd.DataFrame({"early": list(X), "late": list(Y)}).to_parquet(path := tmp_path / "x.parquet")
    with pytest.raises(tl.InputError, match="several columns of lists"):
        rows_of(path)
    assert np.array_equal(rows_of(tl.subject(path, ignore_column="early")), Y)


@pytest.mark.parametrize("key", ["idx", "indices", "index"])
def test_an_array_of_row_numbers_gives_the_ids(key):
    a, b = {"h": X, key: np.arange(ROWS)}, {"h": X[ORDER], key: ORDER}
    assert value({"a": a, "b": b}) == pytest.approx(1)


@pytest.mark.parametrize("beside", [FIRST, ANIMALS[FIRST], np.where(ORDER < 9, "", IDS)])
def test_labels_in_another_order_show_that_the_rows_are(tmp_path, beside):
    files = {name: tmp_path / f"{name}.npz" for name in "ab"}
    np.savez(files["a"], h=X, about=beside)
    np.savez(files["b"], h=X[ORDER], about=beside[ORDER])
    with pytest.raises(tl.InputError, match="same values of 'about' in different orders"):
        value(files)
    assert value({n: tl.subject(file, ignore_column="ids") for n, file in files.items()}) < 0.1
    swapped = np.r_[beside[9::-1], beside[10:]]  # as two models' answers might be
    np.savez(files["b"], h=X, about=swapped)
    assert value(files) == pytest.approx(1)


def test_row_numbers_come_before_a_column_of_words_that_repeat(tmp_path):
    frame = pd.DataFrame(X).add_prefix("V").assign(animal=ANIMALS[FIRST])
    files = {name: tmp_path / f"{name}.csv" for name in "ab"}
    frame.to_csv(files["a"])
    frame.iloc[ORDER].to_csv(files["b"])
    assert value(files) == pytest.approx(1)
    frame.iloc[ORDER].reset_index(drop=True).to_csv(files["b"])
    with pytest.raises(tl.InputError, match="'animal' in different orders"):
        value(files)


@pytest.mark.parametrize("batches", [2, 25])
@pytest.mark.parametrize("prefix", ["", "unit"])
@pytest.mark.parametrize("index", [False, True])
def test_a_file_that_was_appended_to(tmp_path, batches, prefix, index):
    for batch in np.split(X, batches):
        pd.DataFrame(batch).add_prefix(prefix).to_csv(tmp_path / "x.csv", mode="a", index=index)
    np.testing.assert_array_equal(rows_of(tmp_path / "x.csv"), X)


def test_a_saved_list_may_be_layers_or_batches(tmp_path):
    parts = torch.tensor(X).split(50)
    torch.save(list(parts), path := tmp_path / "x.pt")
    with pytest.raises(tl.InputError, match="layers, batches or examples"):
        tl.capture(path)
    torch.save({"hidden_states": parts}, path)
    assert len(tl.capture(path)) == 4


def test_class_numbers_are_not_taken_for_a_unit(tmp_path):
    pd.DataFrame({"id": ORDER, "answer": FIRST}).to_csv(path := tmp_path / "a.csv", index=False)
    for given in (path, pd.Series(FIRST)):
        with pytest.raises(tl.InputError, match="--outputs classes"):
            tl.compare({"a": given, "b": given})


def test_a_sigmoid_for_each_label_names_no_class():
    a, b = ({"h": X, "logits": 1 / (1 + np.exp(-X - shift))} for shift in (0, 1))
    table = tl.compare({"a": a, "b": b}, ["same_prediction", "rms_difference"]).table
    assert list(table["value"].isna()) == [True, False]
    assert "sigmoid" in table["note"][0]


def test_classes_that_are_saved_beside_the_outputs_line_them_up(tmp_path):
    files = {name: tmp_path / f"{name}.npz" for name in "ab"}
    np.savez(files["a"], logits=X[:, :3], classes=ANIMALS)
    np.savez(files["b"], logits=X[:, [2, 0, 1]], classes=ANIMALS[[2, 0, 1]])
    assert value(files, "same_prediction") == 1


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("marks_padding", [False, True])
def test_a_mask_of_any_name_and_sense(left, marks_padding):
    states = X.reshape(40, 5, 6)
    real = (np.arange(5) <= np.arange(40)[:, None] % 5)[:, :: -1 if left else 1]
    saved = {"h": states, "m": real != marks_padding, "input_ids": FIRST.reshape(40, 5)}
    expected = np.mean(states, axis=1, where=real[..., None])
    np.testing.assert_allclose(rows_of(tl.subject(saved, pool="mean")), expected)
    with pytest.raises(tl.InputError, match="Call it attention_mask"):
        tl.capture({key: x[~real.all(axis=1)] for key, x in saved.items()})


def test_shards_and_arrays_written_as_text_are_named_for_what_they_are(tmp_path):
    with pytest.raises(tl.InputError, match="parts of one layer"):
        tl.capture({"batch_0": X, "batch_1": Y})
    pd.DataFrame({"text": IDS, "vector": list(WIDE[:, :30])}).to_csv(tmp_path / "x.csv")
    with pytest.raises(tl.InputError, match="lists written as text"):
        tl.capture(tmp_path / "x.csv")
