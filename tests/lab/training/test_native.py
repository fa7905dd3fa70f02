"""The C that trained some of the published runs gives what JAX gives."""

import json
import sys
from dataclasses import replace

import pytest

from benchmarks.native.step import NativeTrainer
from tests.command import TINY, UNRENDERED, twinlens
from twinlens.errors import InputError
from twinlens.lab.study.study_file import load_config
from twinlens.support.tables import read_tables
from twinlens.support.tensors import read_tensors

# It has a process of its own, because loading it changes how the processor treats tiny numbers.
NATIVE = [sys.executable, "-m", "benchmarks.native.train"]
SETTINGS = [
    "models.widths=[16, 48]",  # each takes its own way through the matrix product
    "data.max_length=70",  # so that a sentence spans several runs of queries
    "training.steps=10",
    "analysis.role_measures=[]",
    "analysis.ranked_measures=[]",
]


@pytest.mark.slow
def test_a_study_trained_in_c_is_the_study_that_jax_trains(tmp_path, pytestconfig):
    in_c, in_jax = tmp_path / "c", tmp_path / "jax"
    twinlens(*TINY, in_c, *SETTINGS, command=NATIVE, cwd=pytestconfig.rootpath)
    for folder in (in_c, in_jax):
        options = [f"--set={setting}" for setting in SETTINGS]
        twinlens("study", *TINY, *options, "--out", folder, command=UNRENDERED)

    (engine,) = json.loads((in_c / "run.json").read_text())["engines"]
    assert engine["engine"] == "benchmarks.native"
    assert 0 < engine["gradient_error"] < 1e-5
    checkpoints = list(in_jax.glob("models/*/step-000000010.safetensors"))
    assert len(checkpoints) >= 4
    for path in checkpoints:
        found = read_tensors(in_c / path.relative_to(in_jax))["losses"]
        assert found == pytest.approx(read_tensors(path)["losses"], abs=1e-4)
    found, expected = (
        read_tables(folder / "tables")["similarity"].query("measure == 'cka'")["value"].to_numpy()
        for folder in (in_c, in_jax)
    )
    assert found == pytest.approx(expected, abs=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    "change", [{"heads": 2}, {"width": 24}, {"family": "encoder"}, {"tied_embeddings": False}]
)
def test_the_c_refuses_a_model_that_it_would_get_wrong(change):
    member = load_config("repeated").members["decoder-w16-s0"]
    with pytest.raises(InputError, match="only the paper's decoder"):
        NativeTrainer(replace(member.plan, **change), member.recipe)
