"""Whatever goes wrong, running the same command again ends with the same tables."""

import json
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import pytest

import twinlens as tl
from benchmarks import faults
from tests.command import COMMAND, TINY, UNRENDERED, contents, twinlens
from twinlens.lab.runner import train
from twinlens.lab.study.folder import RunFolder
from twinlens.support.tensors import read_tensors, write_tensors

pytestmark = pytest.mark.heavy

ENDLESS = [*TINY, "--set=training.steps=9000000", "--set=models.widths=[4]"]


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture
def start():
    started = []

    def begin(*arguments):
        command = [*UNRENDERED, "study", *map(str, arguments)]
        started.append(
            psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield begin
    for process in started:
        if process.poll() is None:
            process.kill()
        process.wait()
        process.stderr.close()


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def workers_of(study):
    """A study has other children for a moment, such as the `uname` that names its processor."""
    workers = []
    for child in study.children():
        with suppress(psutil.NoSuchProcess):
            if "twinlens.lab.runner.worker" in child.cmdline():
                workers.append(child)
    return workers


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_kills_at_random_moments_change_no_table(tiny_run, tmp_path, monkeypatch):
    spans = {"sampling": ("", (0.5, 1.5)), "training": ("Training", (4, 7))}
    spans |= {"analysis": ("Comparing", (0, 0.3)), "reporting": ("Drawing", (0, 1))}
    monkeypatch.setattr(faults, "STAGES", spans)
    rng = random.Random(0)
    landed = [faults.kill_during(stage, TINY, tmp_path, rng) for stage in spans]
    faults.finish(TINY, tmp_path, workers=1)
    assert sum(landed) >= 3
    assert faults.tables(tmp_path) == faults.tables(tiny_run)
    assert not list(tmp_path.rglob("*partial"))


@pytest.mark.slow
def test_a_running_study_from_start_to_stop(tmp_path, start):
    study = start(*ENDLESS, "--out", tmp_path, "--workers", 1)
    wait_for(lambda: list(tmp_path.glob("analysis/*/accuracy-100-*")))
    assert (
        "Another twinlens is running"
        in twinlens("study", *ENDLESS, "--out", tmp_path, status=2).stderr
    )
    first, second, *_, last = twinlens("status", tmp_path).stdout.splitlines()[1:]
    assert ("training" in first, "waiting" in second, last) == (True, True, "The study is running.")

    workers = workers_of(study)
    study.send_signal(signal.SIGINT)
    assert f"To carry on, run:\n  twinlens study {TINY[0]}" in study.communicate()[1]
    assert study.returncode == 130
    assert not any(map(alive, workers))
    (saved,) = tmp_path.glob("models/*/resume-*")
    assert f"{int(saved.stem[-9:]):,} of 9,000,000" in twinlens("status", tmp_path).stdout
    assert "This report is partial: 0 of the 2" in twinlens("report", tmp_path).stdout
    assert (tmp_path / "figures/accuracy.svg").exists()

    for number in (signal.SIGKILL, signal.SIGTERM):  # the second also meets a dead study's lock
        study = start(*ENDLESS, "--out", tmp_path, "--workers", 2)
        wait_for(lambda study=study: len(workers_of(study)) == 2)
        workers = workers_of(study)
        study.send_signal(number)
        wait_for(lambda workers=workers: not any(map(alive, workers)))
    assert "To carry on" in study.communicate()[1]


def finish(folder, names=("decoder-w8-s0",)):
    run = RunFolder.open(folder)
    runs = [train.ModelRun(run, run.config.members[name], print) for name in names]
    train.finish(runs, print)


def test_stacked_seeds_train_as_they_do_alone_even_from_different_steps(copy):
    names = ["decoder-w8-s0", "decoder-w8-s1"]
    paths = [sorted((copy / "models" / name).glob("step-*")) for name in names]
    alone = [read_tensors(each[3]) for each in paths]
    for path in (paths[0][3], paths[1][3], paths[1][2]):
        path.unlink()
    finish(copy, names)
    for expected, each in zip(alone, paths, strict=True):
        np.testing.assert_allclose(read_tensors(each[3])["losses"], expected["losses"], atol=2e-3)


def test_the_pace_of_stacked_seeds_leaves_out_compiling(copy, monkeypatch):
    """On a made-up clock, the first step takes 1,000 ticks and every other takes one."""
    names, steps = ["decoder-w8-s0", "decoder-w8-s1"], set()
    for name in names:
        (copy / "models" / name / "step-000000150.safetensors").unlink()
    real = train.ModelRun.batch
    monkeypatch.setattr(train.ModelRun, "batch", lambda run: steps.add(run.step) or real(run))
    clock = SimpleNamespace(monotonic=lambda: len(steps) + 999 * bool(steps))
    monkeypatch.setattr(train, "time", clock)
    finish(copy, names)
    note = json.loads((copy / "models" / names[0] / "progress.json").read_text())
    assert note["seconds_per_step"] == 1


def test_resuming_between_checkpoints_is_exact(copy, tmp_path, monkeypatch):
    other = shutil.copytree(copy, tmp_path / "other")
    last = "models/decoder-w8-s0/step-000000150.safetensors"
    for folder in (copy, other):
        (folder / last).unlink()
    finish(other)

    real = train.ModelRun.batch

    def crash_at_130(run):
        if run.step == 130:
            raise KeyboardInterrupt
        return real(run)

    with monkeypatch.context() as patch:
        patch.setattr(train, "SAVE_SECONDS", 0)
        patch.setattr(train.ModelRun, "batch", crash_at_130)
        with pytest.raises(KeyboardInterrupt):
            finish(copy)
    assert [path.stem[-3:] for path in sorted(copy.glob("models/*/resume-*"))] == ["129", "130"]
    finish(copy)
    assert (copy / last).read_bytes() == (other / last).read_bytes()
    assert not list(copy.glob("models/*/resume-*"))


def test_checkpoints_that_do_not_fit_are_run_again_and_give_the_same_scores(tiny_run):
    run, measures = tl.load(tiny_run), ["cka", "cka_debiased", "pwcca", "mutual_knn", "kappa"]
    models = {n: tl.subject(run.subject(f"decoder-w8-s{n}"), layers="layer1.*") for n in (0, 1)}
    options = {"inputs": "unseen_depth", "components": "matching", "sample": 30}
    roomy = tl.compare(models, measures, **options)
    with patch("twinlens.lens.engine.collect._ACTIVATION_BYTES", 10**9):
        tight = tl.compare(models, measures, **options)
    columns = ["value", "low", "high"]
    np.testing.assert_allclose(tight.table[columns], roomy.table[columns], atol=1e-5)
    np.testing.assert_allclose(tight.table["floor"], roomy.table["floor"], atol=0.1)


@pytest.mark.slow
def test_damaged_files_are_noticed_and_made_again(copy, tiny_run):
    cut, flipped = (copy / f"models/decoder-w8-s1/step-000000{n}.safetensors" for n in (150, "010"))
    cut.write_bytes(cut.read_bytes()[:2000])
    for path in (flipped, copy / "data/unseen_depth.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    min(copy.glob("analysis/unseen_depth-150-*/*.json")).write_text('{"cells": {')
    with pytest.raises(tl.InputError, match="is damaged"):
        tl.load(copy).subject("decoder-w8-s1")

    manifest = json.loads((copy / "run.json").read_text())
    manifest["environments"][0]["processor"] = "another"
    (copy / "run.json").write_text(json.dumps(manifest))
    errors = twinlens("study", *TINY, "--out", copy, command=UNRENDERED).stderr
    assert errors.count("falls back to the checkpoint before") == 2
    assert "continues with a different processor" in errors
    assert len(json.loads((copy / "run.json").read_text())["environments"]) == 2
    for pattern in ("tables/*", "**/*.safetensors", "models/*/loss.csv"):
        assert contents(copy, pattern) == contents(tiny_run, pattern)


@pytest.mark.slow
def test_growth_begun_by_mistake_can_be_taken_back(copy, tiny_run, start):
    study = start(*TINY, "--set=training.steps=9000000", "--out", copy, "--workers", 1)
    wait_for(lambda: list(copy.glob("models/*/step-000001000.*")))
    study.terminate()
    study.wait()
    twinlens("study", *TINY, "--out", copy, "--workers", 1, command=UNRENDERED)
    assert contents(copy, "tables/*") == contents(tiny_run, "tables/*")


def test_a_full_disk_stops_the_run_and_harms_nothing(copy):
    # A limit on the size of files fails a write part-way, as a full disk does, and needs no root.
    before = contents(copy, "[dmt]*/**/*")
    bigger = ["study", *TINY, "--set=models.widths=[4,8,16]", "--out", copy]
    limited = ["bash", "-c", 'ulimit -f 15 && exec "$@"', "-", *COMMAND, *map(str, bigger)]
    done = subprocess.run(limited, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: The disk is full")
    assert before.items() <= contents(copy).items()
    assert not list(copy.rglob("*partial"))


@pytest.mark.slow
def test_lost_and_diverged_models_are_named_and_the_others_finish(copy, start):
    # One model is given a state whose next update is NaN, and another's worker is killed.
    (copy / "models/decoder-w4-s0/step-000000150.safetensors").unlink()
    poisoned = copy / "models/decoder-w4-s0/step-000000100.safetensors"
    weights = read_tensors(poisoned)
    write_tensors(
        poisoned, weights | {"square.embedding.tokens": weights["square.embedding.tokens"] - 1}
    )
    study = start(*TINY, "--set=models.seeds=[0,1,2]", "--out", copy, "--workers", 1)
    wait_for(lambda: workers_of(study))[0].kill()
    errors = study.communicate()[1]

    assert study.returncode == 1
    assert "decoder-w8-s2 did not finish. Its worker was killed, most likely for lack of" in errors
    assert (
        "decoder-w4-s0 is left out: its loss or weights became NaN or infinite at step 102"
        in errors
    )
    tables = tl.load(copy).tables
    assert list(tables["models"]["state"]) == ["diverged", *["finished"] * 4, "unfinished"]
    compared = {*tables["similarity"]["model_a"], *tables["similarity"]["model_b"]}
    assert compared == set(tables["models"].query("state == 'finished'")["model"])


@pytest.mark.parametrize("command", [["study", *TINY, "--out"], ["status"], ["report"]])
def test_a_folder_from_a_newer_version_is_refused_untouched(tmp_path, command):
    (tmp_path / "run.json").write_text('{"format": 99}')
    assert "Upgrade twinlens" in twinlens(*command, tmp_path, status=2).stderr
    assert list(contents(tmp_path)) == ["run.json"]
