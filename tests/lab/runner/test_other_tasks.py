"""Whole studies of other tasks, of a user's own network, and with a sweep."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import twinlens as tl
from tests.command import TINY, UNRENDERED, contents, twinlens

EXAMPLES = Path(__file__).parents[3] / "examples"
FOR_ANY_TASK = {"accuracy", "similarity", "link", "leaderboard", "parting"}
FEW_MEASURES = "--set=analysis.ranked_measures=[stress_agreement]"


def sets(*changes):
    return [f"--set={change}" for change in changes]


@pytest.mark.slow
def test_flip_flop_gets_every_table_but_the_papers(tmp_path):
    changes = sets("data.task=flipflop", "data.max_length=16")
    shown = twinlens("study", *TINY, *changes, FEW_MEASURES, "--out", tmp_path).stdout
    run = tl.load(tmp_path)
    assert FOR_ANY_TASK | {"accuracy_by_distance"} <= run.tables.keys()
    assert not {"claims", "algorithm"} & run.tables.keys()
    assert not any(word in shown for word in ("depth", "Friedman", "bracket"))
    for name in ("accuracy", "accuracy_by_distance", "link", "parting"):
        assert (tmp_path / f"figures/{name}.svg").exists()

    lines = run.sentences("sparse")
    words = np.array([line.split() for line in lines])
    after_read = (np.roll(words, 1, axis=1) == "r").ravel()
    a, b = (
        tl.capture(run.subject(f"decoder-w8-s{seed}"), lines)["logits"][after_read].argmax(axis=1)
        for seed in (0, 1)
    )
    stored = run.tables["accuracy"].query("model == 'decoder-w8-s0' and split == 'sparse'")
    assert stored["accuracy"].iloc[-1] == pytest.approx(
        np.mean(a == words.ravel()[after_read].astype(int))
    )
    agreement = run.comparison("sparse").matrix("same_prediction")
    assert agreement.loc["decoder-w8-s0", "decoder-w8-s1"] == pytest.approx(np.mean(a == b))


@pytest.mark.slow
def test_a_sweep_on_token_files_grows_resumes_exactly_and_outlives_its_files(tmp_path):
    rng, files = np.random.default_rng(0), tmp_path / "files"
    files.mkdir()
    for name, length in (("train", 3), ("test", 3), ("longer", 5)):
        lines = (
            f"{' '.join(each)} => {each[0]}" for each in rng.choice(list("abcdef"), (80, length))
        )
        (files / f"{name}.txt").write_text("\n".join(lines))
    (tmp_path / "study.toml").write_text(
        f"extends = {TINY[0]!r}\n[data]\ntask = 'tokens'\nanswer_after = '=>'\n[data.files]\n"
        "train = 'files/train.txt'\ntest = 'files/test.txt'\nlonger = 'files/longer.txt'\n"
        "[models]\nwidths = [8]\nseeds = [0, 1, 2, 3]\n"
        "[training]\noptimiser = 'sgd'\nlearning_rate = 0.3\ndropout = 0.1\n"
    )
    study, run = ["study", tmp_path / "study.toml", FEW_MEASURES], tmp_path / "run"
    twinlens(*study, "--set=training.steps=120", "--out", run, command=UNRENDERED)
    first = {path: path.stat().st_mtime_ns for path in run.glob("models/*/step-*")}
    sweep = "--set=sweep.training.dropout=[0.1,0.9]"
    assert "dropout_0.9-s2" in twinlens(*study, sweep, "--out", run, "--dry-run").stdout
    twinlens(*study, sweep, "--out", tmp_path / "whole", command=UNRENDERED)

    shutil.rmtree(files)
    shown = twinlens(*study, sweep, "--out", run).stdout
    assert {path: path.stat().st_mtime_ns for path in first} == first
    last = "models/*/step-000000150*"
    assert contents(run, last) == contents(tmp_path / "whole", last)
    assert contents(run, "tables/[!w]*") == contents(tmp_path / "whole", "tables/[!w]*")

    tables = tl.load(run).tables
    assert tables.keys() >= FOR_ANY_TASK
    assert list(tables["models"]["training.dropout"]) == [0.1] * 4 + [0.9] * 4
    assert set(tables["link"]["held_fixed"]) == {"dropout"}
    effect = tables["effects"].query("split == 'test' and measure == 'accuracy'").iloc[0]
    assert effect["effect"] < -0.2
    assert "dropout at 0.9 in place of 0.1" in shown
    assert (run / "figures/factor_dropout.svg").exists()


@pytest.mark.slow
def test_a_users_task_and_network_are_imported_only_on_trust(tmp_path, monkeypatch):
    for name in ("own_task", "own_network"):
        assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 60
        shutil.copy(EXAMPLES / f"{name}.py", tmp_path / f"my_{name}.py")
    changes = sets(
        "data.task=my_own_task.Parity",
        "models.architectures=[decoder,my_own_network.GRU]",
        "models.widths=[8]",
        "analysis.components=matching",
        "analysis.stitched=[final]",
        "sweep.training.steps=[30,150]",
    )
    study = ["study", *TINY, *changes, FEW_MEASURES, "--out", "run"]
    assert "GRU takes no layers" in twinlens(*study, cwd=tmp_path).stderr

    monkeypatch.syspath_prepend(tmp_path)
    run, own = tl.load(tmp_path / "run"), "my_own_network.GRU-w8-s0"
    assert FOR_ANY_TASK | {"accuracy_by_ones", "effects"} <= run.tables.keys()
    assert run.comparison("longer").matrix("cka", "final").notna().all(axis=None)
    assert tl.capture(run.subject("decoder-w8-s0"), "longer")["logits"].shape[1] == 2
    with pytest.raises(tl.InputError, match="trust_code=True"):
        run.subject(own)
    with pytest.raises(tl.InputError, match="trust_code=True"):
        tl.capture(run.subject("decoder-w8-s0"), ["1 0 = odd"])
    assert not {"my_own_task", "my_own_network"} & sys.modules.keys()
    for command in ("status", "report"):  # from elsewhere, the modules cannot even be found
        twinlens(command, tmp_path / "run", command=UNRENDERED)

    network = run.subject(own, trust_code=True)
    together = tl.capture(network, ["1 1 1 = odd", "1 0 = odd"])
    alone = network.model(np.array([0, 2, 1, 3]), lambda name, x: x)
    np.testing.assert_allclose(together["logits"][5:], alone[:, 4:], atol=1e-5)
    pair = ["compare", f"run:run/{own}", "run:run/decoder-w8-s0", "--inputs=longer"]
    assert "--trust-code" in twinlens(*pair, cwd=tmp_path, status=2).stderr
    twinlens(*pair, "--trust-code", cwd=tmp_path)

    code = tmp_path / "my_own_network.py"
    code.write_text(
        (was := code.read_text()).replace("return state, state", "return state, -state")
    )
    assert "no longer computes what it did" in twinlens(*study, cwd=tmp_path, status=2).stderr
    code.write_text(was)
    task = tmp_path / "my_own_task.py"
    task.write_text(task.read_text().replace("(2, 7)", "(3, 7)") + "\n")
    assert "no longer draws the train split" in twinlens(*study, cwd=tmp_path, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden_size), x)", "hidden_size), x, reverse=True)", "depends on later tokens"),
        (
            '"final", states)',
            '"final", states + self.readout.bias[0] * states[-1])',
            "later tokens",
        ),
        ('"final", states)', '"final", states / len(tokens))', "depends on the example's length"),
        ("2 * width, vocabulary,", "2 * width, 3,", "must return scores of shape"),
        ('"final"', '"embedding"', "a name already taken"),
        ('tap("final", states)', 'tap("final", states[None])[0]', "Tap positions × features"),
        ("max_length: int, ", "", "called with the keywords vocabulary, width, max_length"),
    ],
)
def test_a_users_faulty_network_is_refused_before_training(tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text((EXAMPLES / "own_network.py").read_text().replace(old, new))
    change = "--set=models.architectures=[mine.GRU]"
    assert message in twinlens("study", "quick", change, cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "runs").exists()
