"""What a check records of its models and inputs."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import twinlens as tl

X = np.random.default_rng(0).standard_normal((50, 4))


def remote(x, key):
    return {"logits": x}


class Client:
    def __init__(self, name_or_path=""):
        self.name_or_path = name_or_path

    def __call__(self, x):
        return {"logits": x}

    def __repr__(self):
        return "Client(key='secret')"


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (partial(remote, key="secret"), "the function remote"),
        (Client(), "Client"),
        (Client("org/model"), "Client from org/model"),
        (Client("/srv/secret/model"), "Client from model"),
        (Client("https://me:secret@models.invalid/model?key=secret"), "Client from model"),
        (Client("https://me:secret@models.invalid"), "Client from models.invalid"),
    ],
)
def test_a_model_in_memory_is_named_without_its_secrets(model, name):
    provenance = tl.check(Client(), model, X).provenance
    assert (provenance["candidate"], provenance["inputs"]) == (name, {"": "ndarray in memory"})


def test_a_path_is_as_it_was_typed_before_a_shell_expanded_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", logits=X)
    provenance = tl.check(Path("a.npz"), str(tmp_path / "a.npz")).provenance
    assert (provenance["reference"], provenance["candidate"]) == ("a.npz", "~/a.npz")
