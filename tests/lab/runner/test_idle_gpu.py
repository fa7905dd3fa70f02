"""What stops the fused step on a first run, and that a long study then says so."""

import shutil
import sysconfig
from types import SimpleNamespace

import pytest

import twinlens as tl
from twinlens.errors import Failure
from twinlens.lab.runner import engines, run_study
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.study_file import load_config
from twinlens.lab.training.fused.card import Card, why_triton_cannot_build


@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs a C compiler")
def test_triton_needs_a_compiler_that_can_include_python_h(tmp_path, monkeypatch):
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert f"cannot include it from {tmp_path}" in why_triton_cannot_build()
    (tmp_path / "Python.h").touch()
    assert why_triton_cannot_build() is None
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert "cannot be run" in why_triton_cannot_build()


@pytest.mark.parametrize(
    ("changes", "visible", "jax_can", "stops"),
    [
        ([], "0", False, True),
        (["models.heads=2"], "0", False, True),
        ([], "", False, False),
        ([], "0", True, False),
        (["training.steps=100"], "0", False, False),
        (["training.engine=jax"], "0", False, False),
    ],
)
def test_only_a_long_study_beside_an_idle_gpu_stops(
    tmp_path, monkeypatch, changes, visible, jax_can, stops
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(engines, "find_card", lambda: "Triton needs Python.h")
    monkeypatch.setattr(engines, "jax_takes_gpus", lambda: jax_can)
    folder = RunFolder(tmp_path, load_config("paper", changes))
    if stops:
        with pytest.raises(tl.InputError, match=r'(Python\.h|2 heads).*training\.engine to "jax"'):
            engines.choose_engine(folder)
    else:
        assert engines.choose_engine(folder).card is None


def test_slurm_is_not_asked_for_a_gpu_that_nothing_can_use(monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda name: None)
    monkeypatch.setattr(engines, "jax_takes_gpus", lambda: False)
    with pytest.raises(tl.InputError, match=r"GPU idle.*Triton"):
        engines.fused_on_slurm(load_config("paper", ["slurm.gpus=1"]))


def test_a_long_study_whose_fused_step_fails_does_not_turn_to_the_cpu(tmp_path):
    folder, rounds = RunFolder(tmp_path, load_config("paper")), []
    pool = SimpleNamespace(
        folder=folder, failures=["SystemError: no"], run=lambda *job, **_: rounds.append(job)
    )
    members, engine = list(folder.config.members.values()), engines.Engine(Card("H200", "cuda"))
    with pytest.raises(Failure, match=r'SystemError: no\n.*training\.engine to "jax"'):
        run_study.train(pool, members, engine, stacked=False)
    assert len(rounds) == 1
