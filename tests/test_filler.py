"""The filler sees what it should, and writes what it was trained to."""

import pytest
import torch
import toy
from torch.testing import assert_close

import sfdiff
from sfdiff import BLANK, filler_inputs, filler_mask, pad

STORY = "A dog saw a ball. Lily was very happy. The cat was in the box."


def lay_out(model, ids, prompt=1):
    is_slot = [model.vocabulary.is_keyword[i] for i in ids]
    scaffold, _ = sfdiff.split(ids, is_slot)
    return scaffold, filler_inputs(pad([ids]), pad([is_slot]), torch.tensor([prompt]))


def logits(model, scaffold, inputs):
    return model.filler(inputs, model.filler.read(pad([scaffold])), filler_mask(inputs))[0]


@pytest.mark.parametrize("prompt", [1, 3, 7, 9])
def test_a_word_is_seen_only_from_its_turn_on(model, prompt):
    scaffold, inputs = lay_out(model, toy.encode(model, STORY), prompt)
    before, turn = logits(model, scaffold, inputs), inputs.turn[0]
    for i in range(1, len(turn)):
        other = inputs._replace(word=inputs.word + (torch.arange(len(turn)) == i))
        changed = (logits(model, scaffold, other) != before).any(-1)
        assert changed.tolist() == (turn >= turn[i]).tolist()
        if inputs.word[0, i] not in sfdiff.SENTENCE_ENDS:  # those are known from the scaffold
            assert not changed[i - 1], "a target leaks"


def test_the_first_word_reads_the_far_end_of_the_scaffold(model):
    scaffold, inputs = lay_out(model, toy.encode(model, STORY))
    other = [*scaffold[:-3], model.vocabulary.ids["tree"], *scaffold[-2:]]
    assert not torch.allclose(logits(model, scaffold, inputs)[0], logits(model, other, inputs)[0])


@pytest.mark.parametrize("prompt", [1, 3, 7, 9])
def test_cached_writing_equals_one_uncached_pass(model, prompt):
    ids = toy.encode(model, STORY)
    scaffold, _ = lay_out(model, ids)
    longer = scaffold[:-1] + scaffold[1:]  # so that the first story is padded
    passes = []

    def record(_, arguments, output):
        output[..., BLANK] += 2.5  # keeps sentences short, so that no two share a position
        passes.append((arguments[0], output[0]))

    hook = model.filler.register_forward_hook(record)
    rng = torch.Generator().manual_seed(0)
    *_, (sentences, _) = model.filler.write(ids[:prompt], [scaffold, longer], 1.0, rng)
    hook.remove()

    keywords = iter(scaffold[sum(model.vocabulary.is_keyword[i] for i in ids[:prompt]) :])
    written = [next(keywords) if i == BLANK else i for s in sentences for i in s.pattern]
    assert next(keywords, None) is None and len(written) > len(scaffold)
    _, inputs = lay_out(model, (ids[:prompt] + written)[:-1], prompt)
    assert inputs.position.unique().numel() == inputs.position.numel()
    last_fed = {}  # position -> (pass, is it a bet?, logits); a lost bet's position is fed again
    for turn, (fed, stepped) in enumerate(passes[prompt > 1 :]):
        for i in fed.word[0].nonzero()[:, 0].tolist():
            last_fed[int(fed.position[0, i])] = turn, i >= len(stepped) // 2, stepped[i]
    turns, bets, stepped = zip(
        *(last_fed[p] for p in inputs.position[0, prompt - 1 :].tolist()), strict=True
    )
    assert any(bets) and max(turns) < inputs.turn.max()

    turn = torch.tensor([*range(1 - prompt, 0), *turns])
    seen_from = turn + torch.tensor([False] * (prompt - 1) + [*bets])  # a bet, once it is won
    mask = (seen_from <= turn[:, None]) | torch.eye(len(turn), dtype=torch.bool)
    whole = model.filler(inputs, model.filler.read(pad([scaffold])), mask)[0, prompt - 1 :]
    whole[:, BLANK] += 2.5
    assert_close(torch.stack(stepped), whole, atol=1e-4, rtol=0)


def test_a_filler_that_never_takes_a_keyword_is_made_to(model):
    scaffold, _ = lay_out(model, toy.encode(model, STORY))
    model.filler.register_forward_hook(
        lambda _, __, out: out.index_fill(-1, torch.tensor(BLANK), -99)
    )
    passes = list(model.filler.write(scaffold[:1], [scaffold], 1.0, torch.Generator()))
    assert len(passes) == sfdiff.MAX_SENTENCE + 3  # the longest sentence has three slots
    assert sum(s.pattern.count(BLANK) for s in passes[-1][0]) == len(scaffold) - 1
