"""Training's sampled softmax stands in for the whole one."""

import numpy as np
import pytest
import torch
import toy

import data
import sfdiff
from sfdiff import BLANK, PAD

SIZE = len(sfdiff.RESERVED) + len(toy.TAGS)


def encoded(model, n):
    return [toy.encode(model, story) for story in toy.stories(n)]


def test_a_shortlist_has_the_words_said_and_its_sum_is_right_on_average():
    rng, said = torch.Generator().manual_seed(0), torch.tensor([[7, 3], [3, 0]])
    chance, mass = torch.linspace(0.02, 0.5, 50), torch.rand(50, generator=rng)
    lists = [data.shortlist(said, chance, rng) for _ in range(2000)]
    assert all({0, 3, 7} <= set(words.tolist()) and len(words) < 35 for words, _ in lists)
    sums = torch.stack([mass[words] @ log_weight.exp() for words, log_weight in lists])
    assert sums.mean().item() == pytest.approx(mass.sum().item(), rel=0.03)


def test_every_word_that_a_stage_may_say_has_a_chance(model, monkeypatch):
    monkeypatch.setattr(data, "SHORTLIST", 4)
    ids = model.vocabulary.ids
    in_slots, in_patterns = data.listing_chances(np.hstack(encoded(model, 50)), model.vocabulary)
    assert (in_slots > 0).all() and in_patterns.nonzero()[:, 0].equal(model.filler.fillers)
    assert in_slots.sum() == pytest.approx(4) and in_patterns.sum() == pytest.approx(4)
    assert in_slots[ids["dog"]] > in_slots[ids["red"]] > in_slots[ids["the"]]
    assert in_patterns[ids["the"]] > in_patterns[ids["lost"]] > in_patterns[ids["The"]]


def test_the_losses_on_shortlists_are_near_the_exact_ones(model):
    story, chances = [toy.encode(model, "Lily saw a dog.")], torch.full((2, SIZE), 0.5)
    chances[1, model.vocabulary.is_keyword] = 0
    ours, exact = [], []
    for seed in range(100):
        for losses, given in ((ours, chances), (exact, None)):
            batch = data.make_batch(story, model.vocabulary, model.config, [seed], given)
            losses.append(model(batch)[1])
    ours, exact = torch.stack(ours), torch.stack(exact)
    assert (ours != exact).any(0).all()
    torch.testing.assert_close(ours.mean(0), exact.mean(0), atol=0.1, rtol=0)


def test_a_pattern_that_fills_its_row_can_still_end(model):
    story, never = [toy.encode(model, "Lily saw a red dog.")], torch.zeros(2, SIZE)
    batch = data.make_batch(story, model.vocabulary, model.config, [0], never)
    assert PAD not in batch.inputs.word and {PAD, BLANK} < set(batch.for_pattern.words.tolist())
    assert model(batch)[0].isfinite()


def test_training_takes_shortlists_and_validation_every_word(fit, monkeypatch):
    sizes, forward = {True: set(), False: set()}, sfdiff.SFDiff.forward

    def spy(model, batch):
        sizes[torch.is_grad_enabled()].add(len(batch.for_slots.words) / len(model.vocabulary.words))
        return forward(model, batch)

    monkeypatch.setattr(sfdiff.SFDiff, "forward", spy)
    fit("--steps", 2)
    assert max(sizes[True]) < 1 and sizes[False] == {1}
