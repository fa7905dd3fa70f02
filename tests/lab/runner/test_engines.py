"""Which engine trains a study, and whole studies with the fused step in Triton's interpreter."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import twinlens as tl
from tests.command import TINY, UNRENDERED, contents, twinlens
from twinlens.lab.runner import engines
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.growth import check_growth
from twinlens.lab.study.study_file import load_config
from twinlens.lab.training.fused.card import Card
from twinlens.support.manifest import environment as environment_of_run
from twinlens.support.manifest import read_manifest
from twinlens.support.tensors import read_tensors, write_tensors

SMALL = [
    *TINY,
    *("--set=models.widths=[16]", "--set=training.batch_size=4", "--set=data.eval_sentences=10"),
    *("--set=analysis.role_measures=[]", "--set=analysis.ranked_measures=[]"),
]
FUSED = "--set=training.engine=fused"


def study(folder, steps, *options, interpret=True, **keywords):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    if not interpret:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    keywords = {"command": UNRENDERED, "env": environment} | keywords
    return twinlens(
        "study", *SMALL, f"--set=training.steps={steps}", *options, "--out", folder, **keywords
    )


def losses(folder, step):
    paths = sorted(folder.glob(f"models/*/step-{step:09d}.safetensors"))
    return np.array([read_tensors(path)["losses"] for path in paths])


def used(folder):
    return json.loads((folder / "run.json").read_text())["engines"]


def test_a_study_takes_the_engine_of_the_preset_that_it_extends(tmp_path):
    (mine := tmp_path / "mine.toml").write_text("extends = 'paper'\n[models]\nseeds = [4]")
    sources = ("paper", "laptop", str(mine))
    assert [load_config(each).training.engine for each in sources] == ["auto", "jax", "auto"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ([], "Training with the fused step, which suits the models and H200"),
        (["models.architectures=[decoder,construction]"], "Training with the fused step"),
        (["models.heads=2"], "Training with JAX. .* decoder-w16, .*head"),
        (["models.architectures=[decoder,lstm]"], "Training with JAX. .* lstm-w16"),
        (["training.optimiser=sgd"], "Training with JAX. .* its optimiser is sgd"),
        (["sweep.training.dropout=[0,0.1]"], "Training with JAX. .* it has dropout"),
        (["sweep.training.products=[float32,bfloat16]"], "Training with JAX. .* is swept"),
        (["data.task=flipflop"], "Training with JAX. .* scored tokens alone"),
        (["models.widths=[16,48]"], "Training with JAX. .* decoder-w48"),
    ],
)
def test_auto_says_what_it_took_and_why(tmp_path, monkeypatch, changes, said):
    monkeypatch.setattr(engines, "find_card", lambda: Card("H200", "cuda"))
    engine = engines.choose_engine(RunFolder(tmp_path, load_config("paper", changes)))
    assert re.match(said, engine.reason)
    assert bool(engine.card) == ("with the fused" in said)


def test_on_slurm_one_job_trains_everything_only_if_it_has_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert engines.fused_on_slurm(load_config("paper", ["slurm.gpus=1"])) == (True, "")
    fused, reason = engines.fused_on_slurm(load_config("paper"))
    assert (fused, "slurm.gpus is 0" in reason) == (False, True)
    with pytest.raises(tl.InputError, match="gpus is 0"):
        engines.fused_on_slurm(load_config("paper", ["training.engine=fused"]))


@pytest.mark.slow
@pytest.mark.parametrize(("change", "reason"), [("heads=1", "CUDA|GPU"), ("heads=2", "head")])
def test_fused_is_refused_where_it_cannot_run(tmp_path, change, reason):
    done = study(tmp_path / "run", 5, FUSED, f"--set=models.{change}", interpret=False, status=2)
    assert re.fullmatch(f"Error: The fused step cannot be used: .*({reason}).*\n", done.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_engine_trains_as_the_other_does_and_resumes_its_run(tmp_path):
    plain, mixed = tmp_path / "plain", tmp_path / "mixed"
    study(plain, 8)
    study(mixed, 2, FUSED)
    (record,) = used(mixed)
    assert record["card"] == "Triton's interpreter"
    assert 0 < record["gradient_error"] < 0.03
    assert set(tl.load(mixed).tables["models"]["state"]) == {"finished"}

    study(mixed, 5, "--set=training.engine=jax")
    before = contents(mixed, "models/*/step-*")
    study(mixed, 8, FUSED)
    assert before.items() < contents(mixed, "models/*/step-*").items()
    assert [each["engine"] for each in used(mixed)] == ["fused", "jax", "fused"]
    np.testing.assert_array_equal(losses(mixed, 8)[:, :2], losses(mixed, 2))
    assert 0 < np.abs(losses(mixed, 8) - losses(plain, 8)).max() < 5e-3
    ours, theirs = (tl.load(each).tables["similarity"] for each in (mixed, plain))
    assert ours["value"].notna().tolist() == theirs["value"].notna().tolist()
    shutil.rmtree(mixed / "analysis/decoder-w16-s0")
    study(mixed, 8, FUSED, interpret=False)  # with nothing left to train, it needs no card
    assert "part by the fused step" in tl.load(mixed).tables["warnings"]["warning"].iloc[-1]
    assert tl.load(mixed).config["training"]["engine"] == "fused"


@pytest.mark.slow
def test_a_fused_study_analyses_as_it_goes_saves_on_ctrl_c_and_drops_a_diverged_seed(tmp_path):
    # A step in the interpreter can take longer than a worker is given to save.
    patient = "import twinlens.lab.runner.pool as pool; pool.SECONDS_TO_SAVE = 200;"
    command = [
        *UNRENDERED[:2],
        patient + UNRENDERED[2],
        "study",
        *SMALL,
        FUSED,
        "--set=training.steps=9000",
        "--out",
        tmp_path,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    with subprocess.Popen(
        [*command, "--workers=2"], env=environment, stderr=subprocess.PIPE
    ) as running:
        deadline = time.monotonic() + 300
        notes = tmp_path / "models/decoder-w16-s1/progress.json"
        while not (
            list(tmp_path.glob("analysis/*s1/accuracy-0-*"))
            and list(tmp_path.glob("analysis/unseen_depth-0-*/*.json"))
            and json.loads(notes.read_text())["step"]
        ):
            assert time.monotonic() < deadline
            assert running.poll() is None
            time.sleep(0.1)
        running.send_signal(signal.SIGINT)
        assert b"To carry on" in running.communicate()[1]
    assert running.returncode == 130

    latest = [
        max(model.glob("*.safetensors"), key=lambda path: path.stem[-9:])
        for model in sorted(tmp_path.glob("models/*"))
    ]
    stored = read_tensors(latest[0])
    step = len(stored["losses"])
    assert step > 0
    write_tensors(
        latest[0], stored | {"square.embedding.tokens": stored["square.embedding.tokens"] - 1}
    )
    assert "decoder-w16-s0 is left out" in study(tmp_path, step + 3).stderr
    assert list(tl.load(tmp_path).tables["models"]["state"]) == ["diverged", "finished"]


@pytest.mark.slow
def test_a_wrong_gradient_is_refused_before_any_training_and_checked_once(tmp_path):
    from twinlens.lab import training

    broken = tmp_path / "src"
    shutil.copytree(Path(training.__file__).parents[2], broken / "twinlens")
    step = broken / "twinlens/lab/training/step.py"
    step.write_text(step.read_text().replace("return -jnp.sum(", "return -1.04 * jnp.sum("))
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(broken)}
    errors = study(tmp_path / "run", 4, FUSED, env=environment, status=1).stderr
    assert re.search(r"is 3\.\d% away from JAX's, and the limit is 3%", errors)
    assert not (tmp_path / "run/models").exists()
    errors = study(tmp_path / "auto", 4, "--set=training.engine=auto", env=environment).stderr
    assert "since the fused step failed" in errors
    assert used(tmp_path / "auto") == [{"engine": "jax"}]
    assert losses(tmp_path / "auto", 4).shape == (2, 4)

    # A condition that has passed the check on this card is not checked again, but a new one is.
    study(tmp_path / "sound", 2, FUSED)
    study(tmp_path / "sound", 3, FUSED, env=environment)
    wider = "--set=models.widths=[16,32]"
    errors = study(tmp_path / "sound", 3, FUSED, wider, env=environment, status=1).stderr
    assert "gradient for decoder-w32-s0" in errors


def test_only_the_papers_own_presets_average_the_loss_by_sentence():
    names = [path.stem for path in Path(engines.__file__).parents[1].glob("study/presets/*.toml")]
    by_sentence = [name for name in names if load_config(name).training.loss_average == "sentence"]
    assert sorted(by_sentence) == ["by_sentence", "paper"]


def test_a_finished_run_leaves_the_card_and_says_how_to_carry_on_with_its_loss(tiny_run, tmp_path):
    config = load_config(*TINY)
    for path, on_cores in [(tiny_run, True), (tmp_path, False)]:
        assert engines.keeps_to_the_cores(engines.Engine(), RunFolder(path, config)) == on_cores
    changed = load_config(*TINY, ["training.loss_average=sentence"])
    with pytest.raises(tl.InputError, match=r"add: --set training\.loss_average=token"):
        check_growth(tiny_run, read_manifest(tiny_run), changed)


def test_the_environment_is_recorded_without_being_installed(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: real(name.replace("twinlens", "absent")))
    assert environment_of_run()["twinlens"] == tl.__version__


@pytest.mark.slow
def test_a_dry_run_times_the_fused_step(tmp_path):
    done = study(tmp_path / "run", 100, "--set=training.engine=auto", "--dry-run")
    assert "Training with the fused step" in done.stderr
    assert "Time: about" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_second_study_compiles_nothing_even_after_a_program_was_cut_short(tmp_path):
    environment = {
        key: value for key, value in os.environ.items() if not key.endswith(("CACHE_DIR", "SECS"))
    }
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    missed = [
        "PERSISTENT COMPILATION CACHE MISS" in study(tmp_path / name, 4, env=environment).stderr
        for name in "ab"
    ]
    assert missed == [True, False]
    for program in (tmp_path / "cache").rglob("*-cache"):
        program.write_bytes(program.read_bytes()[:100])
    del environment["JAX_EXPLAIN_CACHE_MISSES"]
    assert "cache" not in study(tmp_path / "c", 4, env=environment).stderr
    assert contents(tmp_path / "a", "tables/*") == contents(tmp_path / "b", "tables/*")
    assert contents(tmp_path / "a", "tables/*") == contents(tmp_path / "c", "tables/*")


@pytest.mark.slow
def test_on_a_gpu_machine_the_parent_keeps_to_the_cpu_and_its_workers_do_not(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    script = (
        "from twinlens.lab.runner import machine; machine.leave_cards_to_workers(); import jax;"
        "print(jax.config.jax_platforms, machine.worker_environment(0).get('JAX_PLATFORMS'),"
        "machine.worker_environment(0, on_cpu=True)['JAX_PLATFORMS'])"
    )
    environment = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    environment["CUDA_VISIBLE_DEVICES"] = "0"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert shown.split() == [b"cpu", b"None", b"cpu"]
