"""Whole studies, run through the command."""

import json
import shutil

import equinox as eqx
import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.command import DATA, TINY, UNRENDERED, contents, twinlens
from tests.lens.measures.cases import DECLARED, LIVE
from twinlens.lab.runner.checks import check
from twinlens.lab.runner.jobs import Answer, Score, meanwhile, missing_scores
from twinlens.lab.study.folder import RunFolder
from twinlens.support.tensors import read_tensors

pytestmark = pytest.mark.heavy

SIX = [
    *("accuracy", "similarity_by_width", "similarity_over_training"),
    *("similarity_by_activation", "projections", "measures"),
]


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


def test_the_folder_holds_the_tables_and_figures(tiny_run):
    for name in [*SIX, "overview", "link", "roles", "parting", "algorithm", "loss"]:
        for ending, start in (("svg", b"<svg"), ("png", b"\x89PNG"), ("pdf", b"%PDF")):
            assert (tiny_run / f"figures/{name}.{ending}").read_bytes().startswith(start)
    accuracy = pd.read_csv(tiny_run / "tables/accuracy.csv")
    assert len(accuracy) == len(accuracy.groupby(["model", "step", "split"])) == 4 * 4 * 3
    loss = pd.read_csv(tiny_run / "tables/loss.csv").groupby("model")["loss"]
    assert (loss.last() < loss.first() - 0.2).all()
    links = pd.read_csv(tiny_run / "tables/link.csv")
    assert set(links["held_fixed"].fillna("")) == {"", "width"}
    assert (links["p_adjusted"] >= links["p_value"]).sum() == links["p_value"].notna().sum() > 50


def test_a_study_compares_what_it_says(tiny_run):
    table = pd.read_csv(tiny_run / "tables/similarity.csv")
    seeds = table["model_a"].str[:-3] == table["model_b"].str[:-3]
    last, earlier = table[table["step_a"] == 150], table[table["step_a"].isin([10, 100])]
    ranked = table["measure"].isin(["rsa", "stress_agreement", "kappa"])
    assert set(table["split"][ranked]) == {"in_distribution"}
    stitched = last.query("measure == 'stitching'")
    assert seeds[stitched.index].all()
    assert set(stitched["component_a"]) == {"layer1.key", "final"}
    assert len(last.query("measure == 'same_prediction'")) == 6 * 3
    assert len(last.query("measure == 'pwcca'")) == 2 * len(last.query("measure == 'cka'"))
    assert set(earlier["measure"]) == {"cka", "same_prediction"}
    assert seeds[earlier.index].all()
    chief = table["measure"].isin(["cka", "pwcca", "procrustes", "same_prediction", *LIVE[:3]])
    withheld = table["note"].str.contains("no interval", na=False)
    for given in (table["floor"].notna(), table["low"].notna() | withheld):
        assert (given == (chief & seeds & (table["step_a"] == 150))).all()


def test_the_leaderboard_ranks_every_measure_on_in_distribution_inputs(tiny_run):
    run = tl.load(tiny_run)
    board = run.tables["leaderboard"]
    assert set(board["measure"]) == {*DECLARED, "width"}
    assert board["correlation_held"].dropna().is_monotonic_decreasing
    inside = run.comparison("in_distribution").matrix("rsm_distance", "final")
    outside = run.comparison("unseen_depth").matrix("same_prediction")
    row = board.query("measure == 'rsm_distance' and component == 'final'").iloc[0]
    assert row["correlation"] == pytest.approx(tl.link(inside, outside).correlation)
    held = tl.link(inside, outside, hold=[4, 4, 8, 8])
    assert row["correlation_held"] == pytest.approx(held.correlation)


def test_the_tables_are_what_a_notebook_gets_from_the_checkpoints(tiny_run):
    run = tl.load(tiny_run)
    networks = {name: run.subject(name) for name in ("decoder-w4-s0", "decoder-w8-s1")}
    sentences = run.sentences("unseen_depth")
    a, b = captured = [tl.capture(network, sentences) for network in networks.values()]
    stored = run.comparison("unseen_depth")

    x, y = (each["layer1.key"] - each["layer1.key"].mean(axis=0, dtype=float) for each in captured)
    cka = np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)
    assert stored.matrix("cka", "layer1.key").loc[*networks] == pytest.approx(cka, abs=1e-6)
    closers = [word.endswith(")") for line in sentences for word in line.split()]
    same = np.mean(a["logits"][closers].argmax(axis=1) == b["logits"][closers].argmax(axis=1))
    for result in (
        stored,
        tl.compare(networks, "same_prediction", inputs=sentences),
        tl.compare(dict(zip(networks, captured, strict=True)), "same_prediction"),
    ):
        assert result.matrix("same_prediction").loc[*networks] == pytest.approx(same, abs=1e-6)


def test_capture_gives_each_sentence_what_it_would_get_alone(tiny_run):
    network = tl.load(tiny_run).subject("decoder-w8-s0", step=100)
    assert isinstance(network.model, eqx.Module)
    together = tl.capture(network, ["(c c) END", "(a (b b) a) END"])
    alone = tl.capture(network, ["(a (b b) a) END"])
    assert list(together.groups) == [0] * 3 + [1] * 5
    for name, values in alone.items():
        np.testing.assert_allclose(together[name][3:], values, atol=1e-5)
    weights = alone["layer1.attention"][:, 0]
    scores = alone["layer1.query"] @ alone["layer1.key"].T / 8**0.5
    odds = np.tril(np.exp(scores - scores.max()))
    np.testing.assert_allclose(weights, odds / odds.sum(axis=1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: run.subject("decoder-w8-s5"), "Did you mean"),
        (lambda run: run.subject("decoder-w8-s0", step=5), "Choose from: 0, 10, 100, 150"),
        (lambda run: tl.capture(run.subject("decoder-w8-s0"), ["(z z)"]), "knows only a to c"),
        (lambda run: tl.capture(run.subject("decoder-w8-s0"), ["(a a) " * 24]), "positions for 48"),
        (lambda run: tl.capture(run.subject("decoder-w8-s0"), ["(a b)"]), "line 1, token 2"),
    ],
)
def test_bad_requests_from_a_notebook(tiny_run, use, message):
    with pytest.raises(tl.InputError, match=message):
        use(tl.load(tiny_run))


@pytest.mark.slow
def test_the_report_is_redrawn_from_the_tables_alone(tiny_run, tmp_path):
    shutil.copy(tiny_run / "run.json", tmp_path)
    assert "lost its tables" in twinlens("report", tmp_path, status=2).stderr
    shutil.copytree(tiny_run / "tables", tmp_path / "tables")
    assert "of the 4 trained models learned the task" in twinlens("report", tmp_path).stdout
    assert contents(tmp_path, "figures/*.png") == contents(tiny_run, "figures/*.png")


@pytest.mark.slow
def test_likeness_on_a_sample_leaves_accuracy_and_agreement_on_every_sentence(tiny_run, tmp_path):
    for name in ("data", "models"):
        shutil.copytree(tiny_run / name, tmp_path / name)
    shutil.copy(tiny_run / "run.json", tmp_path)
    fewer = ["likeness_sentences=30", "ranked_measures=[]", "role_measures=[stitching]"]
    command = ["study", *TINY, *(f"--set=analysis.{each}" for each in fewer), "--out", tmp_path]
    twinlens(*command, "--workers=1", command=UNRENDERED)
    ours, whole = tl.load(tmp_path), tl.load(tiny_run)

    def last(run, table, query):
        return run.tables[table].query(query).reset_index(drop=True)

    for table, query in [
        ("accuracy", "step == 150"),
        ("accuracy_by_depth", "step == 150"),
        ("similarity", "step_a == 150 and measure == 'same_prediction'"),
    ]:
        pd.testing.assert_frame_equal(last(ours, table, query), last(whole, table, query))
    assert set(last(ours, "accuracy", "step == 0")["sentences"]) == {30}
    assert "measured on up to 30 examples of each split" in (tmp_path / "report.html").read_text()
    assert len(ours.tables["parting"]) == len(whole.tables["parting"])
    networks = {name: ours.subject(name) for name in ours.models}
    first = ours.sentences("unseen_depth")[:30]
    expected = tl.compare(networks, "cka", inputs=first, components=["final"]).matrix(
        "cka", "final"
    )
    found = ours.comparison("unseen_depth").matrix("cka", "final")
    np.testing.assert_allclose(found, expected, atol=1e-5)

    next(tmp_path.glob("analysis/decoder-w8-s1/answers-*depth*.safetensors")).write_bytes(b"")
    assert missing_scores(RunFolder.open(tmp_path)) == [Answer("decoder-w8-s1", "unseen_depth")]


def test_a_step_that_training_has_passed_is_analysed_meanwhile_but_not_the_last(tiny_run, tmp_path):
    shutil.copytree(tiny_run / "models", tmp_path / "models")
    folder = RunFolder(tmp_path, RunFolder.open(tiny_run).config)
    assert meanwhile(folder, 150) == []
    (tmp_path / "models/decoder-w4-s0/step-000000100.safetensors").unlink()
    jobs = meanwhile(folder, 100)
    assert jobs[:3] == [Score(name, 100) for name in list(folder.config.members)[1:]]
    assert [job.models for job in jobs[3:]] == [["decoder-w8-s0", "decoder-w8-s1"]] * 3


def test_a_different_study_is_refused_with_the_settings_that_differ(tiny_run):
    before = contents(tiny_run)
    changes = ["--set=training.batch_size=9", "--set=models.heads=2", "--set=models.seeds=[0]"]
    errors = twinlens("study", *TINY, *changes, "--out", tiny_run, status=2).stderr
    for difference in ("batch_size is 8 there and 9 here", "heads 1 there and 2 here", "seeds is"):
        assert difference in errors
    assert contents(tiny_run) == before


@pytest.mark.slow
def test_a_grown_study_reuses_its_work_and_ends_as_one_run_whole(tiny_run, tmp_path):
    smaller = ["models.widths=[8]", "training.steps=120", "analysis.measures=[cka]"]
    twinlens(
        "study",
        *TINY,
        *(f"--set={change}" for change in smaller),
        "--out",
        tmp_path,
        command=UNRENDERED,
    )
    (tmp_path / "notes.txt").write_text("mine")
    done = stamps(tmp_path, "*/**/*.safetensors") | stamps(tmp_path, "analysis/*/*")
    twinlens("study", *TINY, "--out", tmp_path, "--workers", 1, command=UNRENDERED)
    assert {path: path.stat().st_mtime_ns for path in done} == done
    assert contents(tmp_path, "tables/*") == contents(tiny_run, "tables/*")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert "150 of 150" in (status := twinlens("status", tmp_path).stdout)
    assert "The study is finished." in status


@pytest.mark.slow
def test_a_run_stored_in_format_1_opens_reports_and_grows(tmp_path):
    shutil.unpack_archive(DATA / "format-1.zip", tmp_path)
    assert tl.load(tmp_path / "comparison").matrix("cka", "h").loc["a", "b"] == pytest.approx(0.64)

    folder = tmp_path / "study"
    run = tl.load(folder)
    stored = run.comparison("unseen_depth").matrix("cka", "final").iloc[0, 1]
    networks = {name: run.subject(name) for name in run.models}
    again = tl.compare(networks, "cka", inputs=run.sentences("unseen_depth"), components=["final"])
    assert again.table["value"][0] == pytest.approx(stored, abs=1e-5)
    assert "differ only in their seed" in twinlens("report", folder, command=UNRENDERED).stdout

    weights = contents(folder, "models/*/step-*")
    twinlens(
        "study",
        tmp_path / "study.toml",
        "--set=training.steps=30",
        "--out",
        folder,
        command=UNRENDERED,
    )
    assert weights.items() < contents(folder, "models/*/step-*").items()
    assert tl.load(folder).tables["similarity"]["step_a"].max() == 30


@pytest.mark.slow
@pytest.mark.parametrize("release", ["17ccb84", "15a42d7"])
def test_what_a_release_stored_opens_resumes_and_reports(tmp_path, release):
    shutil.unpack_archive(DATA / f"release-{release}.zip", tmp_path)
    (tmp_path / "finished/tables/accuracy_by_me.csv").write_text("a,b\n1,2\n")
    for name in ("comparison", "finished", "interrupted"):
        twinlens("report", tmp_path / name, command=UNRENDERED)
        assert (tmp_path / name / "report.html").exists()
    saved = tl.load(tmp_path / "comparison")
    assert [len(t) for t in (saved.table, saved.parting, saved.disagreements)] == [60, 48, 60]
    assert saved.links["correlation"].notna().any()
    finished = tl.load(tmp_path / "finished").tables
    assert {name for name in finished if "_by_" in name} == {
        "accuracy_by_depth",
        "accuracy_by_distance",
    }
    assert set(saved.parting["measure"]) == set(finished["parting"]["measure"]) == {"stitching"}
    assert list(finished["models"]["condition"]) == ["decoder-w4"] * 2

    folder = tmp_path / "interrupted"
    before = contents(folder, "models/*/step-*")
    point = max(folder.glob("models/*/resume-*"))
    losses = read_tensors(point)["losses"]
    assert f"{len(losses):,} of 2,000" in twinlens("status", folder).stdout
    twinlens("study", tmp_path / "study.toml", "--out", folder, command=UNRENDERED)
    assert before.items() < contents(folder, "models/*/step-*").items()
    resumed = read_tensors(point.with_name("step-000002000.safetensors"))["losses"]
    assert np.array_equal(resumed[: len(losses)], losses)
    # Another processor rounds otherwise, so only the scores before the stop must be the same.
    ours, theirs = (t["similarity"] for t in (tl.load(folder).tables, finished))
    assert len(ours) == len(theirs)
    earlier = theirs["step_a"] <= 1000
    np.testing.assert_allclose(ours["value"][earlier], theirs["value"][earlier], atol=5e-3)


@pytest.mark.slow
def test_one_seed_on_a_users_file_still_reports_accuracy(tmp_path):
    lines = twinlens("dyck", "sample", "--types", 3, "--depth", 3, "--count", 100).stdout
    (file := tmp_path / "mine.txt").write_text(lines)
    changes = ["models.seeds=[0]", "models.widths=[4]", "data.files.train=mine.txt"]
    command = ["study", *TINY, *(f"--set={change}" for change in changes), "--out", "run"]
    done = twinlens(*command, cwd=tmp_path)
    assert done.stderr.count("With one seed there is nothing to compare") == 1
    assert "mean accuracy is" in done.stdout
    assert (tmp_path / "run/figures/accuracy.svg").exists()
    file.unlink()
    assert "own copy of train" in check(RunFolder.open(tmp_path / "run"))[1].warnings[0]
    file.write_text(lines + "(a a) END\n")
    assert "has changed" in twinlens(*command, cwd=tmp_path, status=2).stderr


@pytest.mark.slow
def test_families_share_one_table_with_a_users_measure(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import twinlens\n"
        "@twinlens.measure(needs='rows', symmetric=True)\n"
        "def widths(x, y, *, times=1):\n"
        "    print('noise')\n"
        "    return times * (x.shape[1] + y.shape[1])\n"
    )
    changes = [
        "models.architectures=[encoder_decoder,lstm,construction]",
        "models.widths=[4]",
        "training.steps=10",
        "analysis.measures=['cka','same_prediction','mine.widths:times=2']",
        "analysis.components=['final','layer1.key']",
        "analysis.role_measures=['attention_similarity','stitching']",
        "analysis.ranked_measures=[]",
    ]
    sets = (f"--set={change}" for change in changes)
    assert "later tokens" in twinlens("study", *TINY, *sets, "--out", "run", cwd=tmp_path).stdout
    run = tl.load(tmp_path / "run")
    result = run.comparison("unseen_depth")
    assert result.matrix("cka", "final").notna().all(axis=None)
    assert result.matrix("widths", "final").loc["lstm-w4-s1", "construction"] == 2 * (4 + 80)
    assert set(run.tables["accuracy"].query("model == 'construction'")["accuracy"]) == {1}
    for name in ("maps", "construction", "accuracy_by_depth"):
        assert (tmp_path / f"run/figures/{name}.pdf").exists()


@pytest.mark.slow
def test_a_dry_run_lists_the_models_and_writes_nothing(tmp_path):
    roles = ["role_measures=[stitching]", "earlier_measures=[cka,attention_similarity]"]
    changes = [f"--set=analysis.{each}" for each in (*roles, "likeness_sentences=30")]
    changes.append("--set=models.widths=[8]")
    shown = twinlens("study", *TINY, *changes, "--dry-run", cwd=tmp_path).stdout
    for part in ("decoder-w8-s0", "decoder-w8-s1", "Disk: about", "Time: about", "jobs of up to"):
        assert part in shown
    assert not list(tmp_path.iterdir())


def test_checkpoints_are_subjects_of_the_compare_command(tiny_run):
    specs = [f"run:{tiny_run}/decoder-w8-s{seed}@150" for seed in (0, 1)]
    shown = twinlens(
        "compare", *specs, "--inputs", "unseen_depth", "--layers", "final", "--json"
    ).stdout
    stored = tl.load(tiny_run).comparison("unseen_depth").matrix("cka", "final")
    first = next(row for row in json.loads(shown) if row["measure"] == "cka")
    assert first["model_a"] == "decoder-w8-s0@150"
    assert first["value"] == pytest.approx(stored.loc["decoder-w8-s0", "decoder-w8-s1"], abs=1e-6)
