"""Whatever a program has allowed PyTorch, a model's float32 products are not rounded."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import twinlens as tl
from tests.lens.check.models import TEXTS, damaged, saved, tiny
from twinlens.lens.backends.pytorch.precision import full_float32

CUDA, CUDNN, ONEDNN = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
SWITCHES = [CUDA.matmul, CUDNN.conv, CUDNN.rnn, ONEDNN.matmul, ONEDNN.conv, ONEDNN.rnn]
WAYS_TO_ALLOW = {
    "the default": lambda: None,
    "allow_tf32": lambda: setattr(CUDA.matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "the newer switch for CUDA": lambda: setattr(CUDA.matmul, "fp32_precision", "tf32"),
    "the newer switch for oneDNN": lambda: setattr(ONEDNN.conv, "fp32_precision", "bf16"),
}


@pytest.fixture(autouse=True)
def switches_put_back():
    before = newer_switches()
    yield
    torch.set_float32_matmul_precision("highest")
    for switch, precision in zip(SWITCHES, before, strict=True):
        switch.fp32_precision = precision


def newer_switches():
    return tuple(switch.fp32_precision for switch in SWITCHES)


def older_switches():
    try:
        return CUDNN.allow_tf32, CUDA.matmul.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:
        return "they contradict the newer ones"


@pytest.mark.parametrize("way", WAYS_TO_ALLOW)
def test_every_switch_is_off_inside_and_as_it_was_afterwards(way):
    WAYS_TO_ALLOW[way]()
    before = newer_switches(), older_switches()
    with full_float32():
        assert set(newer_switches()) == {"ieee"}
        assert older_switches() == (False, False, "highest")
    assert (newer_switches(), older_switches()) == before


class Products(TorchDispatchMode):
    """Notes the switches under which each matrix product is made."""

    def __init__(self):
        super().__init__()
        self.switches = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            self.switches.update(newer_switches())
        return func(*args, **kwargs or {})


def test_no_product_of_a_failing_check_is_rounded(tmp_path):
    """It covers the models' passes, the logits made in slices, and the attribution's gradients."""
    model = tiny("LlamaForCausalLM", vocab_size=4096)
    whole = saved(model, tmp_path / "whole")
    broken = saved(damaged(model, "few bits", 2), tmp_path / "broken")
    torch.set_float32_matmul_precision("high")
    with Products() as products:
        check = tl.check(whole, broken, TEXTS, require="kl_divergence<=1e-6")
    assert check.culprit == "hidden.3"
    assert products.switches == {"ieee"}
