import sys
from types import SimpleNamespace

import pytest

from twinlens.lab.training.fused.card import Card, find_card


@pytest.fixture
def machine(monkeypatch):
    """Stand-ins for PyTorch and Triton, which offer nothing that would start a CUDA context."""

    def set_up(*, interpret=False, cuda="12.8", present=True, major=9, compiler="cc"):
        card = SimpleNamespace(name="NVIDIA X", major=major, minor=0)
        torch = SimpleNamespace(
            __version__="2.13.0",
            version=SimpleNamespace(cuda=cuda),
            cuda=SimpleNamespace(
                is_available=lambda: present, get_device_properties=lambda _: card
            ),
        )
        knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=interpret))
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(knobs=knobs))
        monkeypatch.setenv("CC", compiler)
        if not compiler:
            monkeypatch.setenv("PATH", "")

    return set_up


def test_a_card_or_the_interpreter_is_found(machine):
    machine()
    assert find_card() == Card("NVIDIA X", "cuda")
    machine(interpret=True, cuda=None)
    assert find_card() == Card("Triton's interpreter", "cpu")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"cuda": None}, "PyTorch 2.13.0 was built without CUDA"),
        ({"present": False}, "no NVIDIA card"),
        ({"major": 7}, "compute capability 7.0, and the fused step needs 8.0"),
        ({"compiler": ""}, "needs a C compiler"),
    ],
)
def test_without_one_the_reason_is_given(machine, settings, reason):
    machine(**settings)
    assert reason in find_card()


@pytest.mark.parametrize("module", ["torch", "triton"])
def test_a_missing_package_names_the_extra(machine, monkeypatch, module):
    machine()
    monkeypatch.setitem(sys.modules, module, None)
    assert "twinlens[gpu]" in find_card()
