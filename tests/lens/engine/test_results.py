"""`compare`'s choices, and the object that it returns."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.command import contents, twinlens
from tests.lens.measures.cases import related


def drifting(models=7):
    """Each model is further from the first, in its layers and its outputs alike."""
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((500, 5))
    states = [shared + 0.2 * (1 + i) * rng.standard_normal(shared.shape) for i in range(models)]
    return {
        f"m{i}": {"layer2": rng.standard_normal((500, 4)), "layer10": state, "logits": state}
        for i, state in enumerate(states)
    }


def cells(result):
    return (
        result.table[["model_a", "component_a", "model_b", "component_b"]]
        .agg(" ".join, axis=1)
        .tolist()
    )


def test_the_choice_of_pairs_and_components():
    subjects = drifting(3)

    def chosen(**options):
        return cells(tl.compare(subjects, "cka", **options))

    assert len(chosen()) == 3 * 4
    assert list(tl.compare(subjects, against="m2").matrix("cka", "layer2")) == list(subjects)
    assert chosen(against="m1")[::2] == ["m0 layer2 m1 layer2", "m1 layer2 m2 layer2"]
    assert chosen(pairs="consecutive", components=["layer2"]) == [
        "m0 layer2 m1 layer2",
        "m1 layer2 m2 layer2",
    ]
    assert chosen(pairs=[("m2", "m0")], components="matching") == [
        "m0 layer2 m2 layer2",
        "m0 layer10 m2 layer10",
    ]
    assert chosen(pairs="within")[:3] == [
        "m0 layer2 m0 layer2",
        "m0 layer2 m0 layer10",
        "m0 layer10 m0 layer10",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": "consecutiv"}, "Did you mean 'consecutive'"),
        ({"pairs": [("m0", "m9")]}, "Unknown subject 'm9'"),
        ({"pairs": ("m0", "m1")}, "is not a pair"),
        ({"components": ["layer_2"]}, "Did you mean 'layer2'"),
        ({"groups": [1, 2]}, "one for each of 500 rows"),
        ({"labels": np.arange(500)}, "Row 5 of labels is 5"),
        ({"labels": ["cat"] * 500}, "Row 0 of labels is 'cat'"),
        ({"memory": "plenty"}, "such as '2GB'"),
        ({"intervals": "yes"}, "True, False or 'all'"),
        ({"measures": []}, "no measure"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises(tl.InputError, match=message):
        tl.compare(drifting(2), **options)


def test_outputs_that_cannot_be_compared_leave_a_reason():
    x, y = related(widths=(6, 4))
    subjects = {"a": {"h": x, "logits": x}, "b": {"h": y, "logits": y}, "c": {"h": y}}
    table = tl.compare(subjects, ["cka", "same_prediction"]).table
    assert (table["value"].notna() == (table["measure"] == "cka")).all()
    assert "different classes: 6 and 4" in table["note"][1]
    assert "c has no outputs" in table["note"][3]


def test_identical_subjects_are_pointed_out():
    x, y = related()
    assert tl.compare({"a": x, "b": x.copy(), "c": y}).warnings == [
        "a and b are identical. Check that you did not load one model twice."
    ]


def test_a_matrix_has_both_orders_of_a_measure_that_is_not_symmetric():
    subjects = drifting(3)
    matrix = tl.compare(subjects, ["cka", "pwcca"]).matrix("pwcca", "layer10")
    for a in subjects:
        for b in subjects:
            expected = tl.score(subjects[a]["layer10"], subjects[b]["layer10"], "pwcca")
            assert matrix.loc[a, b] == pytest.approx(expected)


def test_a_positive_link_always_means_alike_with_alike():
    names = ["cka", "procrustes_distance", "same_prediction", "jensen_shannon"]
    result = tl.compare(drifting(), names, intervals=False)
    links = result.links
    assert len(links) == 2 * 2 * 2
    assert (links.query("component == 'layer10'")["correlation"] > 0.9).all()
    assert (links.query("component == 'layer10'")["p_adjusted"] < 0.01).all()
    assert (links.query("component == 'layer2'")["p_adjusted"] > 0.05).all()

    distance, same = result.matrix(names[1], "layer10"), result.matrix("same_prediction")
    row = links.query("component == 'layer10' and measure == 'procrustes_distance'").iloc[0]
    for matrix in (distance, -distance, 1 - distance):
        link = tl.link(matrix, same)
        assert (link.correlation, link.p_value) == (row["correlation"], row["p_value"])


def test_a_plot_has_named_axes_and_layers_in_forward_order():
    spec = tl.compare(drifting(2), "cka").plot("cka").to_dict()
    assert (spec["encoding"]["y"]["title"], spec["encoding"]["x"]["title"]) == ("m0", "m1")
    assert spec["encoding"]["x"]["scale"]["domain"] == ["layer2", "layer10"]


@pytest.mark.heavy
def test_load_is_the_inverse_of_save(tmp_path):
    awkward = ["=1+1", "007", "NA", "'quoted", 'a,"b"\n']
    subjects = dict(zip(awkward, drifting(5).values(), strict=True))
    result = tl.compare(subjects, ["cka", "mutual_knn:k=5", "kappa"], components="matching")
    (tmp_path / "notes.txt").write_text("mine")
    result.save(tmp_path)
    again = tl.load(tmp_path)
    pd.testing.assert_frame_equal(again.table, result.table, check_exact=True)
    pd.testing.assert_frame_equal(again.links, result.links)
    assert again.warnings == result.warnings
    assert list(again.matrix("mutual_knn", "layer2")) == awkward
    assert "\n'=1+1," in (tmp_path / "tables/similarity.csv").read_text()
    assert len(pd.read_csv(tmp_path / "tables/link.csv")) == 4

    saved = contents(tmp_path).keys()
    assert {f"figures/link_cka.{ending}" for ending in ("svg", "png", "pdf")} < saved
    (tmp_path / "report.html").unlink()
    assert "For predicting kappa" in twinlens("report", tmp_path).stdout
    assert contents(tmp_path).keys() == saved

    tl.compare(drifting(2), "procrustes").save(tmp_path)
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"scores_procrustes"}
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_saving_never_replaces_someone_elses_files(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(tl.InputError, match=r"already has report\.html"):
        tl.compare(drifting(2), "cka").save(tmp_path)
    assert contents(tmp_path) == {"report.html": b"mine"}


def test_a_notebook_shows_names_as_text():
    x, _ = related()
    assert "&lt;b&gt;a" in (shown := tl.compare({"<b>a": x, "b": x})._repr_html_())
    assert "<b>a" not in shown


def test_comparing_arrays_and_asking_for_help_import_no_deep_learning_library():
    script = (
        "import sys, numpy, twinlens, twinlens.cli; x = numpy.random.rand(50, 3);"
        "twinlens.compare({'a': x, 'b': x}); print({'jax', 'torch', 'altair'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
