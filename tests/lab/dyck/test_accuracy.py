import numpy as np
import pytest
from scipy.special import softmax

from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.accuracy import CloserAccuracy
from twinlens.lab.tasks.dyck.splits import Language


def test_accuracy_matches_a_loop_with_a_stack():
    sentences = Language(3, 6, 8, 80, seed=0).fresh("train", 200)
    scores = 3 * np.random.default_rng(0).standard_normal((sentences.row_counts.sum(), 3))
    rows, closers = iter(scores), []
    for brackets in sentences:
        stack = []
        for position, token in enumerate(brackets):
            odds = softmax(next(rows))
            if token % 2:
                stack.append(position)
            else:
                kind = token // 2 - 1
                closers.append(
                    [len(stack), position - stack.pop(), odds.argmax() == kind, odds[kind]]
                )
        next(rows)
    depth, distance, right, share = np.array(closers).T

    counts, half = CloserAccuracy(), sentences.row_counts[:100].sum()
    counts.add(sentences[:100].examples(3), scores[:half])
    counts.add(sentences[100:].examples(3), scores[half:])
    far = distance >= 10
    assert counts.shares["accuracy"] == pytest.approx(right[far].mean())
    assert counts.shares["hewitt"] == pytest.approx((share[far] > 0.8).mean())
    for value, accuracy, _ in counts.by_depth.shares():
        assert accuracy == pytest.approx(right[far & (depth == value)].mean())
    for value, accuracy, _ in counts.by_distance.shares():
        assert accuracy == pytest.approx(right[distance == value].mean())


def test_accuracy_is_undefined_when_no_closer_is_far_enough():
    counts = CloserAccuracy()
    counts.add(text.parse(["(a a)"], "").examples(2), np.zeros((3, 2)))
    assert np.isnan(list(counts.shares.values())).all()
