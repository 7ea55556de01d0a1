"""Algorithm 1 on planted words."""

from itertools import permutations

import numpy as np
import pytest

from radedge.core.results import Ranking
from radedge.pipelines.radformer.lexicon import Lexicon
from radedge.pipelines.radformer.lexicon_fitting import Observation, map_terms, unmatched

PLANTED = {"A": {1, 2}, "B": {3}, "C": {4, 5}, "D": {6}}


def seen(terms, words, label="malignant"):
    return Observation(frozenset(terms), label, frozenset(words), frozenset(words))


@pytest.mark.parametrize(
    ("images", "separable"),
    [
        (["A", "BC", "AC"], "ABC"),  # The paper's example.
        (["A", "AB", "BC", "CD"], "ABCD"),
        (["A", "B", "ABC"], "ABC"),  # No one set's difference gives C.
        (["AB", "AC"], "ABC"),  # A needs the derived B or C.
        (["A", "BC", "ABC", ""], "A"),
        (["AB"], ""),
    ],
)
def test_planted_words_are_recovered_in_any_order(images, separable):
    observations = [seen(terms, set().union(*(PLANTED[term] for term in terms))) for terms in images]
    for order in permutations(observations):
        assert map_terms(order) == {term: PLANTED[term] for term in separable}


def test_a_term_has_the_words_of_all_its_images_and_may_be_left_with_none():
    observations = [seen("A", {1}), seen("A", {2}), seen("AB", {1, 2}), seen("AC", {3}), seen("BC", {3, 4})]
    assert map_terms(observations) == {"A": {1, 2}, "B": {4}, "C": {3, 4}}
    assert map_terms(observations[:3]) == {"A": {1, 2}, "B": set()}


def test_a_shared_word_keeps_all_its_terms():
    terms = {"Mass": [1, 2], "cyst": [2]}
    for order in permutations(terms.items()):
        assert Lexicon("gradient", 0.1, dict(order)).names() == {1: "Mass", 2: "cyst / Mass"}


def sighted(weights, epsilon):
    ranking = Ranking(np.arange(len(weights), dtype=np.int32), np.float32(weights), np.empty(0))
    return Observation.of(frozenset(), "normal", ranking, epsilon)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e6])
def test_epsilon_is_scale_free_and_reaches_past_the_top_ten(scale):
    weights = scale * np.array([1, *[0.95] * 14, 0.85, 0, -2])
    assert sighted(weights, 0.1).leading == set(range(15))
    assert sighted(weights, 0.1).top == set(range(10))
    assert sighted(weights, 0).leading == {0}


def test_words_with_no_weight_for_the_class_never_lead():
    assert sighted([0, 0, -1], 0.5).leading == set()


def test_frequent_words_with_no_term_are_counted_by_class():
    observations = [seen("", {1, 7, *({8} if n < 2 else {10 + n})}) for n in range(8)] + [
        seen("", {9}, "benign")
    ]
    assert unmatched(observations, "malignant", {1}) == [(7, 1), (8, 0.25)]
    assert unmatched(observations, "normal", {1}) == []
