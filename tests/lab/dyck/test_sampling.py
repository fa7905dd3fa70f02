import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinlens import InputError
from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.language import nesting, partners
from twinlens.lab.tasks.dyck.sampling import draw
from twinlens.lab.tasks.dyck.splits import Language

PAPER = Language(20, 10, 20, 512, seed=0)


@given(st.integers(1, 60), st.integers(1, 12), st.integers(4, 80), st.integers(0, 999))
def test_draws_are_balanced_and_within_their_limits(types, depth, length, seed):
    rng = np.random.default_rng(seed)
    drawn = draw(rng, 200, types=types, max_depth=depth, max_length=length)
    reread = text.parse(text.to_lines(drawn), "drawn")  # the parser keeps a real stack
    assert np.array_equal(reread.brackets, drawn.brackets)
    assert drawn.deepest.max() <= depth
    assert drawn.lengths.max() + 2 <= length
    assert drawn.types.max() < types


def test_partners_and_nesting():
    opens = text.parse(["(a (b b) (a a) a)", "(c c)"], "").opens
    assert partners(opens).tolist() == [5, 2, 1, 4, 3, 0, 7, 6]
    assert nesting(opens).tolist() == [1, 2, 2, 2, 2, 1, 1, 1]


def test_the_papers_splits_have_the_known_shares_and_lengths():
    train = PAPER.fresh("train", 200_000)
    assert train.lengths.mean() == pytest.approx(38.9, abs=0.5)
    assert np.median(train.lengths) == 8
    assert np.quantile(train.lengths, 0.99) == pytest.approx(334, abs=8)
    assert np.bincount(train.types) / len(train.types) == pytest.approx(0.05, abs=0.001)

    rng, draws, seen = np.random.default_rng(1), 50_000, set(train.structures())
    fresh, deep = (draw(rng, draws, types=20, max_depth=m, max_length=512) for m in (10, 20))
    assert len(fresh) / draws == pytest.approx(0.998, abs=0.001)
    assert sum(s not in seen for s in fresh.structures()) / draws == pytest.approx(0.36, abs=0.01)
    assert np.sum(deep.deepest > 10) / draws == pytest.approx(0.12, abs=0.01)

    structure, depth = PAPER.unseen_structure(20_000, train), PAPER.unseen_depth(20_000)
    assert seen.isdisjoint(structure.structures())
    assert structure.lengths.mean() == pytest.approx(99, abs=2)
    assert (depth.deepest.min(), depth.deepest.max()) == (11, 20)
    assert depth.lengths.mean() == pytest.approx(234, abs=3)


def test_a_larger_split_begins_with_the_smaller_one():
    assert np.array_equal(PAPER.unseen_depth(3000)[:50].brackets, PAPER.unseen_depth(50).brackets)


def test_a_split_that_cannot_be_filled_says_why():
    language = Language(2, 2, 4, 8, seed=0)
    with pytest.raises(InputError, match=r"unseen_structure.*only 0 of.*raise data\.max_length"):
        language.unseen_structure(10, language.fresh("train", 1000))
