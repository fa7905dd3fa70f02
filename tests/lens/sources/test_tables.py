"""Which columns of a table are scored: the features, or else there is a message."""

import csv
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.io

import twinlens as tl
from tests.command import twinlens

ROWS = 200
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, ROWS, 4))
CLEAN = tl.score(X, Y, "cka")
KEPT = np.sort(RNG.choice(5000, ROWS, replace=False))
COUNTS = RNG.poisson(3, ROWS)
TOKENS = ["the", "##ing", "%", "#", "//", "NA", "a,b", '"'] * (ROWS // 8)
SENTENCES = pd.MultiIndex.from_product([range(20), range(10)], names=["sentence_id", "position"])


@pytest.fixture
def both(tmp_path):
    """Saves X and Y in the same way, so that any column that is no feature makes them alike."""

    def compared(name, save, **options):
        subjects = {}
        for side, values in {"a": X, "b": Y}.items():
            save(pd.DataFrame(values).add_prefix("u"), path := tmp_path / f"{side}-{name}")
            subjects[side] = tl.subject(path, **options)
        return tl.compare(subjects, "cka", intervals=False, floors=False)

    return compared


def value_of(result):
    assert result.table["rows"][0] == ROWS
    return result.table["value"][0]


DECLARED = {
    "r.txt": lambda d, p: d.set_axis(KEPT).to_csv(p, sep=" ", index_label=False, quoting=2),
    "index.parquet": lambda d, p: d.set_axis(KEPT).rename_axis("stimulus").to_parquet(p),
    "levels.parquet": lambda d, p: d.set_axis(SENTENCES).to_parquet(p),
    "tokens.csv": lambda d, p: d.set_axis(TOKENS).to_csv(p),
    "units.csv": lambda d, p: d.set_axis([3, 17, 42, 100], axis=1).to_csv(p),
    "line_break.csv": lambda d, p: d.set_axis([*map("s{}".format, KEPT[1:]), "a\nb"]).to_csv(p),
    "image_id.csv": lambda d, p: d.set_axis(KEPT).rename_axis("imageId").to_csv(p),
    "long_id.csv": lambda d, p: d.assign(id=10**17 + KEPT).to_csv(p, index=False),
    "constant.csv": lambda d, p: d.assign(dead=0).to_csv(p, index=False),
    "note.npz": lambda d, p: np.savez(p, acts=d, layer="fc7", labels=COUNTS),
    "struct.mat": lambda d, p: scipy.io.savemat(p, {"h": d.values, "about": {"runs": 3}, "s": "x"}),
}


@pytest.mark.parametrize("name", DECLARED)
def test_what_a_file_declares_is_believed_without_a_warning(both, name):
    result = both(name, DECLARED[name])
    assert value_of(result) == pytest.approx(CLEAN)
    assert result.warnings == []


DOUBTFUL = {
    "label": lambda d: d.assign(label=COUNTS),
    "picture": lambda d: d.assign(picture=np.random.default_rng(0).permutation(KEPT)),
    "batch7": lambda d: d.assign(batch7=np.arange(ROWS) // 20),
    "position": lambda d: d.set_axis(SENTENCES).reset_index(),
    "t1": lambda d: d.assign(t1=np.sqrt(KEPT)),
    "weight": lambda d: d.assign(weight=np.sqrt(COUNTS) * 5),
}


@pytest.mark.parametrize("ending", [".csv", ".parquet"])
@pytest.mark.parametrize("column", DOUBTFUL)
def test_a_column_that_may_be_no_feature_is_asked_about(both, column, ending):
    def save(frame, path):
        frame = DOUBTFUL[column](frame)
        (frame.to_csv if ending == ".csv" else frame.to_parquet)(path, index=False)

    with pytest.raises(tl.InputError, match=f"--ignore-column {column}"):
        both(ending, save)
    result = both(ending, save, ignore_column=column)
    assert value_of(result) == pytest.approx(CLEAN)
    assert f"left out: column '{column}'" in result.readings["a"]
    scored = value_of(both(ending, save, feature_column=column))
    assert value_of(both(ending, save, feature_column="*")) == scored > 0.3
    with pytest.raises(tl.InputError, match="Did you mean 'u0'"):
        both(ending, save, ignore_column=[column, "u00"])


def test_row_numbers_are_asked_about_in_a_file_and_an_array_is_scored_as_it_is(tmp_path):
    numbered = [np.column_stack([np.arange(ROWS), each]) for each in (X, Y)]
    np.save(path := tmp_path / "numbered.npy", numbered[0])
    with pytest.raises(tl.InputError, match=r"Column 0 \(from 0\)"):
        tl.compare({"a": path, "b": path})
    assert tl.score(*numbered) > 0.99
    assert tl.score(X[:, :1] > 0, X[:, 0] > 0) == pytest.approx(1)
    subjects = {n: tl.subject(x, id_column=0) for n, x in zip("ab", numbered, strict=True)}
    assert value_of(tl.compare(subjects, "cka")) == pytest.approx(CLEAN)


def test_a_table_of_counts_and_units_named_like_ids_are_scored_in_silence(tmp_path):
    counts = pd.DataFrame(RNG.poisson(3, (ROWS, 4)), columns=["the", "index", "class", "row"])
    measured = pd.DataFrame(X, columns=["id", "label", "index", "user_id"])
    for frame in (counts, measured):
        frame.to_csv(path := tmp_path / "x.csv", index=False)
        result = tl.compare({"a": path, "b": Y}, "cka", intervals=False)
        assert value_of(result) == pytest.approx(tl.score(frame.to_numpy(), Y, "cka"))
        assert result.warnings == []


def test_an_id_column_lines_the_rows_up(tmp_path):
    order = RNG.permutation(ROWS)
    pd.DataFrame(X).add_prefix("u").assign(pic=KEPT).to_csv(tmp_path / "a.csv", index=False)
    shuffled = pd.DataFrame(Y).add_prefix("u").assign(pic=KEPT).iloc[order]
    shuffled.to_csv(tmp_path / "b.csv", index=False)
    done = twinlens(
        "compare",
        "a.csv",
        "b.csv",
        "--id-column",
        "pic",
        "--measure",
        "cka",
        "--json",
        cwd=tmp_path,
    )
    assert f"{CLEAN:.8f}"[:-1] in done.stdout
    assert "Read a: 200 rows of 4 features; ids from column 'pic'." in done.stderr


def test_a_header_of_unit_numbers_is_asked_about(both):
    def save(frame, path):
        frame.set_axis([3, 17, 42, 100], axis=1).to_csv(path, index=False)

    with pytest.raises(tl.InputError, match="--header or --no-header"):
        both(".csv", save)
    assert value_of(both(".csv", save, header=True)) == pytest.approx(CLEAN)


def test_what_is_left_out_of_a_file_is_named(both):
    reading = both("struct.mat", DECLARED["struct.mat"]).readings["a"]
    assert "left out: 'about' (a MATLAB struct), 's' (a MATLAB char)" in reading


def test_classes_are_matched_by_name():
    logits = pd.DataFrame(X, columns=["cat", "dog", "fox", "index"])
    subjects = {"a": {"logits": logits}, "b": {"logits": logits[["fox", "index", "cat", "dog"]]}}
    result = tl.compare(subjects, "same_prediction")
    assert value_of(result) == 1
    assert "classes put in the order of a" in result.readings["b"]
    subjects["b"] = {"logits": logits.rename(columns={"dog": "wolf"})}
    assert "'dog' and 'wolf'" in tl.compare(subjects, "same_prediction").table["note"][0]


def test_a_tuple_of_layers_is_not_a_tuple_of_examples():
    with pytest.raises(tl.InputError, match=r"dict\(enumerate\(them\)\)"):
        tl.compare({"a": (X, Y, X), "b": (Y, X, Y)})


def test_groups_may_follow_their_ids_but_no_line_is_dropped_to_make_them_fit(tmp_path):
    def score(groups):
        return tl.compare({"a": X, "b": Y}, "cka_debiased", groups=groups).table["value"][0]

    groups, path = np.arange(ROWS) // 20, tmp_path / "groups.txt"
    path.write_text("".join(f"img{row}.png {group}\n" for row, group in enumerate(groups)))
    assert score(path) == score(groups) != score(None)
    for extra in ("other\n" * 20, "doc77\n"):
        path.write_text(extra + "".join(f"doc{group}\n" for group in groups))
        with pytest.raises(tl.InputError, match="Give one for each of 200 rows"):
            score(path)
    path.write_text("".join(f"img {row}.png {group}\n" for row, group in enumerate(groups)))
    with pytest.raises(tl.InputError, match="makes no groups"):
        score(path)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_table(rng):
    """Its values, and the same with an index and a header such as people have."""
    rows, width = int(rng.integers(12, 120)), int(rng.integers(1, 9))
    values = pick(
        rng,
        rng.standard_normal((rows, width)),
        np.maximum(rng.standard_normal((rows, width)), 0).round(3),
        (1000 * rng.standard_normal((rows, width))).round(3),
        1e-7 * rng.standard_normal((rows, width)),
        rng.poisson(4, (rows, width)),
    )
    kept = np.sort(rng.choice(9999, rows, replace=False))
    words = rng.choice(TOKENS, rows)
    index = pick(rng, range(rows), range(1, rows + 1), kept, words, [f"im {n}.png" for n in kept])
    units = np.sort(rng.choice(500, width, replace=False))
    names = pick(rng, range(width), units, [f"u{n}" for n in units], [f"unit {n}" for n in units])
    frame = pd.DataFrame(values, index, names).rename_axis(pick(rng, None, "id", "stimulus", "pic"))
    return values, frame


def save_somehow(frame, path, rng):
    separator, index, header = pick(rng, *",;\t |"), rng.random() < 0.5, rng.random() < 0.7
    quoting = pick(rng, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC)
    writer = pick(rng, "pandas", "pandas", "numpy", "csv")
    if writer == "pandas":
        style = {"sep": separator, "decimal": pick(rng, ".", ","), "quoting": quoting}
        frame.to_csv(path, index=index, header=header, **style)
    elif writer == "numpy":
        names = separator.join(f"u{n}" for n in range(frame.shape[1])) if header else ""
        np.savetxt(path, frame, delimiter=separator, header=names, comments=pick(rng, "# ", ""))
    else:
        table = frame.reset_index() if index else frame
        with path.open("w", newline="") as file:
            rows = [table.columns] * header + list(table.itertuples(index=False))
            csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)


@pytest.mark.parametrize("seed", range(4))
def test_any_table_gives_the_clean_score_or_a_message(tmp_path, seed):
    """What is read must be the table's own values, so that every score is the clean one."""
    rng, outcomes = np.random.default_rng(seed), []
    for number in range(100):
        values, frame = random_table(rng)
        save_somehow(frame, path := tmp_path / f"{number}.csv", rng)
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                (read,) = tl.capture(path).values()
        except tl.InputError:
            outcomes.append("refused")
            continue
        right = read.shape == values.shape and np.allclose(read, values, rtol=1e-12, atol=0)
        assert right, (path.read_text()[:200], [str(w.message) for w in warned])
        outcomes.append("right")
    assert outcomes.count("right") >= 70


ASKED = {
    "named unlike the numbered": lambda d: (3 * d).round().assign(stimulus=COUNTS, u9=COUNTS),
    "never repeats": lambda d: (3 * d).round().assign(u9=RNG.permutation(KEPT)),
    "named like a label": lambda d: d.round().set_axis(list("abcd"), axis=1).assign(y=COUNTS),
    "not a plain number": lambda d: d.assign(u9=[f"{n}%" for n in COUNTS]),
    "long table": lambda d: d.set_axis(map("s{}".format, KEPT // 999))[["u0"]].reset_index(),
}


@pytest.mark.parametrize("sign", ASKED)
def test_counts_and_odd_layouts_are_asked_about_too(both, sign):
    with pytest.raises(tl.InputError, match=sign):
        both(".csv", lambda d, path: ASKED[sign](d).to_csv(path, index=False))


def test_a_confidence_beside_the_scores_is_asked_about():
    logits = pd.DataFrame(X, columns=["cat", "dog", "fox", "confidence"])
    with pytest.raises(tl.InputError, match="--ignore-column confidence"):
        tl.compare({"a": logits, "b": -logits}, "kappa")


@pytest.mark.parametrize("name", ["ids", "image_ids", "val/ids", "paths"])
def test_an_array_of_ids_lines_up_the_others_wherever_it_is(tmp_path, name):
    ids, order = KEPT.astype(str) if name == "paths" else KEPT, RNG.permutation(ROWS)
    np.savez(tmp_path / "a.npz", h=X, **{name: ids})
    (folder := tmp_path / "b").mkdir()
    np.save(folder / "ids.npy", ids[order])
    np.save(folder / "h.npy", Y[order])
    for other in (folder, {"h": Y[order], name: ids[order]}):
        result = tl.compare({"a": tmp_path / "a.npz", "b": other}, "cka")
        assert list(result.table["value"]) == [pytest.approx(CLEAN)]


def test_a_mask_that_is_saved_beside_the_activations_is_used(tmp_path):
    real = np.arange(5) <= COUNTS[:, None]
    for name, x in {"a": X, "b": Y}.items():
        np.savez(tmp_path / name, h=np.where(real[..., None], x[:, None], 9), attention_mask=real)
    result = tl.compare({name: tmp_path / f"{name}.npz" for name in "ab"}, "cka", pool="mean")
    assert list(result.table["value"]) == [pytest.approx(CLEAN)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.set_axis(pd.MultiIndex.from_product([[0, 1]] * 2), axis=1), "second header"),
        (lambda d: pd.DataFrame({"embedding": d.to_numpy().tolist()}), "lists written as text"),
    ],
)
def test_a_table_of_another_shape_is_refused(both, change, message):
    with pytest.raises(tl.InputError, match=message):
        both(".csv", lambda d, path: change(d).to_csv(path, index=False), header=True)


def test_groups_that_differ_only_as_text_stay_apart(tmp_path):
    sections = [f"1.{row // 10 + 1}" for row in range(ROWS)]
    (path := tmp_path / "groups.txt").write_text("\n".join(sections))
    first, second = (tl.compare({"a": X, "b": Y}, groups=g).table for g in (path, sections))
    assert first.equals(second)
