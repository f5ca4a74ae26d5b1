"""The noise, the mask and the sampler do what their comments say."""

import pytest
import torch
import torch.nn.functional as F
import toy
from torch.testing import assert_close

import data
import sfdiff
from sfdiff import END, PAD, Request, Template


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def nothing_given(slots):
    return Template(*(torch.zeros(1, *shape).long() for shape in [(slots,), (slots, 4), (10,)]))


def context(model, scaffold, y, group_start, template=None):
    slots = torch.arange(y.shape[1])
    template = template or nothing_given(len(slots))
    r, words = torch.ones(y.shape[:2]), model.scaffolder.candidates()
    return model.scaffolder(scaffold, y, r, slots, group_start, template, words)[0]


def test_forward_process_has_the_stated_mean_and_variance():
    u = F.normalize(torch.randn(32, generator=rng()), dim=0)
    noise = sfdiff.draw_noise(5000, 4, toy.config(), rng())
    y = sfdiff.add_noise(u, torch.full((5000, 4), 2.0), noise.epsilon).flatten(0, 1)
    assert_close(y.mean(0), 4 * u, atol=0.06, rtol=0)
    assert_close(y.var(0), torch.full((32,), 4.0), atol=0.2, rtol=0)


def test_evidence_is_bayes_rule(model):
    u, r = model.scaffolder.candidates().u, torch.full((1, 4), 1.5)
    y = sfdiff.add_noise(u[None, 20:24], r, torch.randn(1, 4, 32, generator=rng()))
    evidence = model.scaffolder.candidates().evidence(y)
    likelihood = torch.distributions.Normal(1.5**2 * u, 1.5).log_prob(y[0, :, None]).sum(-1)
    assert_close(evidence[0].softmax(-1), likelihood.softmax(-1), atol=1e-4, rtol=0)


def test_training_shows_clean_and_noisy_predecessors():
    noise = sfdiff.draw_noise(2000, 16, toy.config(), rng())
    assert set(noise.group_start[:, -1].tolist()) == {0, 4, 8, 12}
    one_group = noise.r[noise.group_start[:, -1] == 0].unflatten(1, (4, 4)).mean((0, 2))
    assert (one_group.diff() < -0.5).all()


def test_no_noisy_slot_sees_its_answer_or_a_later_block(model):
    scaffold = torch.randint(12, 30, (1, 12), generator=rng())
    y = torch.randn(1, 12, 32, generator=rng())
    group_start = torch.tensor([[0] * 4 + [4] * 8])
    before = context(model, scaffold, y, group_start)
    for slot in range(12):
        this = torch.arange(12) == slot
        changed = (context(model, scaffold + this, y, group_start) != before).any(-1)[0]
        assert changed.tolist() == (slot < group_start[0]).tolist()
        changed = (context(model, scaffold, y + this[:, None], group_start) != before).any(-1)[0]
        may_see = (group_start[0] <= slot) & (torch.arange(12) // 4 >= slot // 4)
        assert changed.tolist() == may_see.tolist()


def test_the_clean_copy_is_causal_and_blind_to_noise(model):
    scaffold, r, slots = torch.arange(12, 20)[None], torch.ones(1, 8), torch.arange(8)
    rest = r, slots, 0 * r, nothing_given(8), model.scaffolder.candidates()
    first, second = (
        model.scaffolder(words, torch.randn(1, 8, 32), *rest)[1]
        for words in (scaffold, scaffold + (slots == 5))
    )
    assert (first != second).any(-1)[0].tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize(
    "pair",
    [
        [("Lily found", [], ""), ("Tom found", [], "")],
        [("Lily found", [], ""), ("Lily lost", [], "")],
        [("", [], "The _ was"), ("", [], "A _ was")],
        [("", ["dog"], ""), ("", ["cat"], "")],
    ],
)
def test_the_first_pass_reads_prompt_pattern_and_keywords(model, pair):
    requests = [Request(model, *given) for given in pair]
    first, second = (next(model.scaffolder.denoise(r, 1, 4, 2, rng()))[1] for r in requests)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("lag", [0, 1, 3, 4])
def test_cached_equals_uncached_and_passes_follow_the_lag(model, lag):
    request = Request(model, "Lily found a dog. Tom saw the", [], "_ " * 15)  # 1 + 5 blocks
    cached, uncached = (
        [
            (words.clone(), confidence.clone())
            for words, confidence in model.scaffolder.denoise(
                request, 1, 4, lag, rng(), use_cache=use_cache
            )
        ]
        for use_cache in (True, False)
    )
    assert_close(cached, uncached, atol=1e-4, rtol=0)
    assert len(cached) == 4 + lag * (5 - 1)


def test_finished_slots_are_read_from_the_cache(model):
    rows = []
    model.scaffolder.layers[0].register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[1]))
    request = Request(model, "", [], "_ " * 12)
    list(model.scaffolder.denoise(request, 1, 2, 2, rng()))
    # Both copies of the active block, the slot before it, and once more the block just finished.
    assert rows == [8, 8, 12, 9, 13, 9, 13, 9]


def test_blocks_behind_an_end_wait_and_go_on_if_it_is_withdrawn(model):
    calls = []

    def steer(_, arguments, output):
        """In passes 3 and 4 slot 9 is END, and from then on slot 17 is."""
        y, r, slots, words = arguments[1], arguments[2], arguments[3], arguments[6]
        calls.append(dict(zip((slots[::4] // 4).tolist(), r[0, ::4].tolist(), strict=True)))
        is_end = slots == (9 if len(calls) < 5 else 17)
        chosen = torch.where(is_end, request.allowed.tolist().index(END), -1)
        return 1000 * words.table[chosen].expand(len(y), -1, -1), 0 * output[1]

    request = Request(model, "", [], "")
    model.scaffolder.register_forward_hook(steer)
    *_, (scaffold, _) = model.scaffolder.denoise(request, 1, 3, 1, rng())
    assert scaffold[0].tolist().index(END) == 17
    assert [list(call) for call in calls[2:]] == [
        [0, 1, 2], [1, 2], [2], [3], [3, 4], [3, 4], [4],
    ]  # fmt: skip
    for block in range(5):
        assert [call[block] for call in calls if block in call] == [0, 1, 3]


def test_guidance_comes_from_the_slot_before(model):
    def forecast_the_same_word(_, arguments, output):
        rows = model.scaffolder.word_table(arguments[0][:, -output[1].shape[1] :])
        return 0 * output[0], 1000 * rows

    model.scaffolder.register_forward_hook(forecast_the_same_word)
    request = Request(model, "Lily found a dog. Tom saw the cat", [], "_ " * 5)
    *_, (scaffold, _) = model.scaffolder.denoise(request, 1, 8, 8, rng())
    assert request.spell_scaffold(scaffold[0].tolist())[5:11] == ["cat"] * 6


def test_a_slot_avoids_the_word_before_it(model, monkeypatch):
    def repeats(penalty):
        monkeypatch.setattr(sfdiff, "PENALTY", penalty)
        *_, (scaffold, _) = model.scaffolder.denoise(Request(model, "Tom", [], ""), 64, 8, 1, rng())
        return (scaffold[:, 2] == scaffold[:, 1]).sum()

    model.scaffolder.register_forward_hook(lambda _, __, out: (0 * out[0], 0 * out[1]))
    model.scaffolder.log_prior.fill_(0)[model.vocabulary.ids["Tom"]] = 4
    assert repeats(0) > 16 and repeats(100) == 0


def test_no_loss_past_the_last_block(model):
    batch = toy.batch(model, ["Lily saw a dog.", toy.stories(1)[0]])
    length = int((batch.scaffold[0] != PAD).sum())
    assert length == 8 and batch.scaffold[0, length - 1] == END
    before = model(batch)[0]
    batch.noise.epsilon[0, length:] += 3
    assert_close(model(batch)[0], before)


@pytest.mark.parametrize("loss", ["ce", "eps"])
def test_a_batch_without_targets_is_harmless(loss):
    model = toy.random_model(loss=loss)
    batch = data.make_batch([[sfdiff.BEGIN, END]], model.vocabulary, model.config, [0])
    batch.template.pinned.copy_(batch.scaffold)
    total, (denoising, _) = model(batch)
    total.backward()
    assert denoising == 0
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
