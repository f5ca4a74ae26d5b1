"""The filler sees what it should, and writes what it was trained to."""

import numpy as np
import pytest
import torch
import toy
from torch.testing import assert_close

import data
import sfdiff
from sfdiff import BLANK, Sampler, filler_inputs, pad

STORY = "A dog saw a ball. Lily was very happy. The cat was in the box."


def lay_out(model, ids, prompt=1):
    is_slot = [model.vocabulary.is_keyword[i] for i in ids]
    scaffold = [i for i in ids if model.vocabulary.is_keyword[i]]
    return scaffold, *filler_inputs(pad([ids]), pad([is_slot]), torch.tensor([prompt]))


def logits(model, scaffold, inputs, mask):
    return model.filler(inputs, model.filler.read(pad([scaffold]), model.filler.fillers), mask)[0]


def write(model, prompts, scaffolds, how):
    frequency, rng = sfdiff.frequencies(model), torch.Generator().manual_seed(0)
    return sfdiff.write(model.filler, pad(prompts), pad(scaffolds), frequency, how, rng)


def fix_scores(model, **given):
    scores = torch.tensor([given.get(word, -99.0) for word in model.vocabulary.words])
    model.filler.register_forward_hook(lambda _, __, out: 0 * out + scores[model.filler.fillers])


@pytest.mark.parametrize(
    ("prompt", "turn"),
    [
        (1, [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 0, 1]),
        (3, [-2, -1, 0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1]),
        (7, [-6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 0, 1]),
        (9, [-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 0, 1]),
    ],
)
def test_a_word_is_seen_only_from_its_turn_on(model, prompt, turn):
    scaffold, inputs, mask = lay_out(model, toy.encode(model, STORY)[:13], prompt)
    before = logits(model, scaffold, inputs, mask)
    for i in range(1, len(turn)):
        other = inputs._replace(word=inputs.word + (torch.arange(len(turn)) == i))
        changed = (logits(model, scaffold, other, mask) != before).any(-1)
        assert changed.tolist() == [later >= turn[i] for later in turn]


def test_the_first_word_reads_the_far_end_of_the_scaffold(model):
    """In one sentence, and past the lookahead, so only cross-attention can show it."""
    scaffold, *fed = lay_out(model, toy.encode(model, "A dog, cat, bird, box, cake, ball."))
    other = [*scaffold[:-3], model.vocabulary.ids["tree"], *scaffold[-2:]]
    assert not torch.allclose(logits(model, scaffold, *fed)[0], logits(model, other, *fed)[0])


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("prompt", [1, 3, 7, 9])
def test_cached_writing_equals_the_pass_of_training(model, monkeypatch, prompt, fixed):
    monkeypatch.setattr(sfdiff, "run", lambda network, _, *arguments: network(*arguments))
    ids, blank, stepped = toy.encode(model, STORY), model.filler.fillers.tolist().index(BLANK), {}
    scaffold, *_ = lay_out(model, ids)
    short = [sfdiff.BEGIN, sfdiff.PERIOD, sfdiff.END]  # it is padded, and is dropped when it ends

    def record(_, arguments, output):
        output[..., blank] += 2.5  # keeps sentences short, so that no two share a position
        fed = arguments[0]
        for i in fed.word[-1].nonzero()[:, 0].tolist():
            stepped[int(fed.position[-1, i])] = output[-1, i]

    hook = model.filler.register_forward_hook(record)
    how = Sampler(temperature=1.0, compile=fixed, plain=True)  # `contrast` would leave few fillers
    *_, (_, pattern) = write(model, [ids[:1], ids[:prompt]], [short, scaffold], how)
    hook.remove()

    said = pattern[1].flatten().tolist()
    keywords = iter(scaffold[sum(model.vocabulary.is_keyword[i] for i in ids[:prompt]) :])
    written = [next(keywords) if i == BLANK else i for i in said if i != sfdiff.PAD]
    assert next(keywords, None) is None and len(written) > len(scaffold)
    _, inputs, mask = lay_out(model, (ids[:prompt] + written)[:-1], prompt)
    whole = logits(model, scaffold, inputs, mask)[prompt - 1 :]
    whole[:, blank] += 2.5
    ours = torch.stack([stepped[p] for p in inputs.position[0, prompt - 1 :].tolist()])
    assert_close(ours, whole, atol=1e-4, rtol=0)


def test_the_loss_is_that_of_each_next_word_of_the_pattern(model):
    batch = toy.batch(model, [STORY, "Lily saw a dog."])
    memory = model.filler.read(batch.keywords, model.filler.fillers)
    logp = model.filler(batch.inputs, memory, batch.mask)
    logp, columns = logp.log_softmax(-1), model.filler.fillers.tolist()
    terms = [
        -logp[b, t, columns.index(word)]
        for b, row in enumerate(batch.targets.tolist())
        for t, word in enumerate(row)
        if word != sfdiff.PAD
    ]
    assert_close(model.filler.loss(batch), torch.stack(terms).mean())


def test_a_filler_that_never_takes_a_keyword_is_made_to(model):
    scaffold, *_ = lay_out(model, toy.encode(model, STORY))
    blank = (model.filler.fillers == BLANK).nonzero()[0]
    model.filler.register_forward_hook(lambda _, __, out: out.index_fill(-1, blank, -99))
    passes = list(write(model, [scaffold[:1]], [scaffold], Sampler()))
    assert len(passes) == sfdiff.MAX_SENTENCE + 3  # the longest sentence has three slots
    assert (passes[-1][1] == BLANK).sum() == len(scaffold) - 1


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1, [0, 0.2, 0.8]), (0.5, [0, 1 / 17, 16 / 17]), (0, [0, 0, 1])]
)
def test_pick_draws_from_the_softmax(temperature, expected):
    scores, rng = (
        torch.tensor([0, 0.2, 0.8]).log().expand(5000, 3),
        torch.Generator().manual_seed(0),
    )
    shares = sfdiff.pick(scores, temperature, rng).bincount(minlength=3) / 5000
    assert shares.tolist() == pytest.approx(expected, abs=0.02) and shares[0] == 0


@pytest.mark.parametrize(("temperature", "kept"), [(0, 1), (0.65, 2), (3, 3)])
def test_contrast_favours_the_rare_among_the_likely(temperature, kept):
    chances, frequency = torch.tensor([0.6, 0.39, 0.01]), torch.tensor([1e-2, 1e-4, 1e-5])
    after = sfdiff.contrast(chances.log(), frequency, temperature).softmax(-1)
    assert (after > 0).tolist() == [i < kept for i in range(3)]
    assert after.argmax() == min(1, kept - 1)


def test_a_rare_word_is_favoured_until_it_is_used_and_never_if_plain(model):
    """Of two equally likely words "red" is far rarer. "very" is as rare, but unlikely."""
    fix_scores(model, red=0, big=0, very=-1.5)
    model.scaffolder.log_prior[model.vocabulary.encode(["red", "very"])] = -30

    def words_at(place, **how):
        stories = model.generate(scaffold="dog .", n=32, seed=0, **how)
        return {word for story in stories for word in story.text.lower().split()[place]}

    first, later = slice(1), slice(1, 9)
    assert words_at(first) == {"red"} and words_at(later) == {"red", "big"}
    assert words_at(first, plain=True) >= {"red", "big"} and "very" in words_at(later, plain=True)


def test_only_a_sentence_that_began_like_an_earlier_one_avoids_its_choice():
    pattern = torch.tensor([[[20, 21], [22, 21], [20, 21], [20, 21], [20, 21]]])
    word, keyword = pattern[..., -1], torch.tensor([[30, 30, 30, 31, 30]])
    chances = torch.tensor([[[0.75, 0.25]] + [[0.5, 0.5]] * 4])
    shares = sfdiff.twin_penalty(chances.log(), pattern, word, keyword) / sfdiff.TWIN_PENALTY
    assert_close(shares, torch.tensor([[[0, 0], [0, 0], [0.75, 0.25], [0, 0], [1, 0.75]]]))
    assert not sfdiff.twin_penalty(chances.log(), pattern[..., :0], word, keyword).any()


@pytest.mark.parametrize(("plain", "second"), [(False, "Red big red"), (True, "Red red red")])
def test_twin_sentences_part_at_their_second_word_unless_plain(model, plain, second):
    fix_scores(model, red=0, big=-1)
    (story,) = model.generate(scaffold="dog . dog .", temperature=0, plain=plain, seed=0)
    assert [text[:11] for text in story.text.split(". ")] == ["Red red red", second]


def test_the_frequencies_of_the_text_are_recovered_from_the_prior(model):
    ids = np.concatenate([toy.encode(model, story) for story in toy.stories(20)])
    model.scaffolder.log_prior.copy_(data.log_prior(ids, model.vocabulary))
    counts = data.count_words(ids, model.vocabulary)
    expected = torch.tensor(counts / counts.sum()).float()
    expected[BLANK] = expected[model.vocabulary.is_keyword].sum()
    assert_close(sfdiff.frequencies(model), expected)
