"""A model on an NVIDIA card gives what it gives on the CPU."""

import pytest
import torch

import twinlens as tl
from tests.lens.check.models import TEXTS, damaged, saved, tiny

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Stored in bfloat16, and with so many classes that their logits are made in slices."""
    folder = tmp_path_factory.mktemp("models")
    model = tiny("LlamaForCausalLM", vocab_size=4096)
    broken = damaged(model, "few bits", 2)
    return saved(model.bfloat16(), folder / "whole"), saved(broken.bfloat16(), folder / "broken")


def divergence(result):
    return result.table.query("measure == 'kl_divergence'")["value"].iloc[0]


@pytest.mark.parametrize("free_bytes", [None, 0], ids=["weights held", "weights streamed"])
def test_the_card_agrees_with_the_cpu_even_with_tf32(models, monkeypatch, free_bytes):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    if free_bytes is not None:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 0))
    cpu, card = (tl.subject(models[0], device=device) for device in ("cpu", "cuda"))
    assert tl.check(cpu, card, TEXTS, require="kl_divergence<=1e-9").passed
    assert torch.backends.cuda.matmul.allow_tf32


def test_a_check_on_the_card_gives_the_cpus_score_and_culprit(models):
    torch.cuda.reset_peak_memory_stats()
    on_the_card = tl.check(*models, TEXTS, require="kl_divergence<=1e-6")
    assert torch.cuda.max_memory_allocated() > 0
    on_the_cpu = tl.check(*(tl.subject(each, device="cpu") for each in models), TEXTS)
    assert divergence(on_the_card) == pytest.approx(divergence(on_the_cpu), rel=1e-3)
    assert on_the_card.culprit == "hidden.3"


def test_a_record_made_on_the_card_stands_in_for_the_model(models, tmp_path):
    record = tl.record(models[0], TEXTS, to=tmp_path / "record")
    live = divergence(tl.check(*models, TEXTS))
    assert divergence(tl.check(record, models[1])) == pytest.approx(live, rel=1e-3)


def test_a_card_that_runs_out_of_memory_gets_a_message(models):
    def greedy(module, batch):
        return torch.empty(2**42, device="cuda")

    with pytest.raises(RuntimeError, match="The memory ran out"):
        tl.check(models[0], tl.subject(models[0], forward=greedy), TEXTS)
