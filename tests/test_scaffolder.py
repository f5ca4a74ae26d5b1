"""The noise, the mask and the sampler do what their comments say."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
import toy
from torch.testing import assert_close

import data
import sfdiff
from sfdiff import CLOSE_QUOTE, END, OPEN_QUOTE, PAD, Sampler


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def one_pass(model, scaffold, y, group_start, r=None, template=None, words=None):
    """(context, forecast) as training computes them, with no cache."""
    network, slots = model.scaffolder, torch.arange(y.shape[1])
    r = torch.ones(y.shape[:2]) if r is None else r
    template = template or toy.lay_out(model)[0]
    hints = network.hints(template)[:, slots].repeat(1, 2, 1)
    mask = sfdiff.scaffolder_mask(slots, slots, group_start, model.config)
    pinned = template.pinned[:, slots]
    return network(
        scaffold, y, r, pinned, slots.repeat(2), hints, mask, words or network.candidates()
    )


@torch.no_grad()
def denoise(model, *prompts, given=None, **how):
    """A copy of the draft's guess and y after each pass."""
    laid_out = toy.lay_out(model, *prompts, **given or {})
    drafts = sfdiff.denoise(model.scaffolder, *laid_out, Sampler(**how), rng())
    return [(draft.guess.clone(), draft.y.clone()) for draft in drafts][1:]


def alpha_bar(r, width=32):
    """The DDPM's ᾱ at signal level r: see docs/method.md."""
    return r**2 / (width + r**2)


def test_the_forward_process_is_a_ddpms():
    u, epsilon = F.normalize(torch.randn(2, 3, 32), dim=2), torch.randn(2, 3, 32)
    r = 5 * torch.rand(2, 3)
    a = alpha_bar(r)[..., None]
    x = a.sqrt() * 32**0.5 * u + (1 - a).sqrt() * epsilon
    assert_close(sfdiff.add_noise(u, r, epsilon), r[..., None] * x / (1 - a).sqrt())


def test_the_reverse_step_has_the_mean_and_variance_of_the_ddpm_posterior():
    """Ho et al. (2020), Eq. 7, from step t at r = 1.5 to step t − 1 at r = 2.5."""
    r, next_r = torch.tensor([1.5]), torch.tensor([2.5])
    now, then = alpha_bar(r), alpha_bar(next_r)
    beta = 1 - now / then
    u, x = F.normalize(torch.randn(1, 32, generator=rng())), torch.randn(1, 32, generator=rng(1))
    mean = (then.sqrt() * beta * 32**0.5 * u + (1 - beta).sqrt() * (1 - then) * x) / (1 - now)
    variance = (1 - then) / (1 - now) * beta

    epsilon = torch.randn(20000, 1, 32, generator=rng(2))
    y = sfdiff.reverse_step(r * x / (1 - now).sqrt(), u, r, next_r, epsilon)
    stepped = y * (1 - then).sqrt() / next_r
    assert_close(stepped.mean(0), mean, atol=0.03, rtol=0)
    assert_close(stepped.var(0), variance.expand(1, 32), atol=0, rtol=0.05)


@pytest.mark.parametrize("loss", ["eps", "ce"])
def test_the_loss_is_its_definition(loss):
    """Eq. 1 is ‖ε − ε_θ‖², where ε_θ is the noise that the guess û implies."""
    model = toy.random_model(loss=loss)
    batch = toy.batch(model, toy.stories(1))
    r, epsilon, group_start = noise = batch.noise._replace(r=batch.noise.r + 0.1)
    words, scaffold = model.scaffolder.candidates(), batch.scaffold
    y = sfdiff.add_noise(words.u[scaffold], r, epsilon)
    context, _ = one_pass(model, scaffold, y, group_start, r, batch.template)
    p = (context @ words.table.T + words.evidence(y)).softmax(-1)
    epsilon_theta = (y - r[..., None] ** 2 * (p @ words.u)) / r[..., None]
    errors = {
        "eps": (epsilon - epsilon_theta).square().sum(-1),
        "ce": -p.gather(2, scaffold[..., None])[..., 0].log(),
    }[loss][(batch.template.pinned == PAD) & (scaffold != PAD)]
    ours, _ = model.scaffolder.losses(batch._replace(noise=noise))
    assert len(errors) > 3 and ours.item() == pytest.approx(errors.mean().item(), rel=1e-5)


def test_evidence_is_bayes_rule(model):
    prior = model.scaffolder.log_prior.normal_(generator=rng())
    u, r = model.scaffolder.candidates().u, torch.full((1, 4), 1.5)
    y = sfdiff.add_noise(u[None, 20:24], r, torch.randn(1, 4, 32, generator=rng()))
    evidence = model.scaffolder.candidates().evidence(y)
    likelihood = torch.distributions.Normal(1.5**2 * u, 1.5).log_prob(y[0, :, None]).sum(-1)
    assert_close(evidence[0].softmax(-1), (prior + likelihood).softmax(-1), atol=1e-4, rtol=0)


def test_training_shows_clean_and_noisy_predecessors():
    noise = sfdiff.draw_noise(2000, 16, toy.config(), rng())
    assert set(noise.group_start[:, -1].tolist()) == {0, 4, 8, 12}
    one_group = noise.r[noise.group_start[:, -1] == 0].unflatten(1, (4, 4)).mean((0, 2))
    assert (one_group.diff() < -0.5).all()


def test_no_noisy_slot_sees_its_answer_or_a_later_block(model):
    scaffold = torch.randint(12, 30, (1, 12), generator=rng())
    y = torch.randn(1, 12, 32, generator=rng())
    group_start = torch.tensor([[0] * 4 + [4] * 8])
    before = one_pass(model, scaffold, y, group_start)[0]
    for slot in range(1, 12):
        this = torch.arange(12) == slot
        changed = (one_pass(model, scaffold + this, y, group_start)[0] != before).any(-1)[0]
        assert changed.tolist() == (slot < group_start[0]).tolist()
        changed = (one_pass(model, scaffold, y + this[:, None], group_start)[0] != before).any(-1)
        may_see = (group_start[0] <= slot) & (torch.arange(12) // 4 >= slot // 4)
        assert changed[0].tolist() == may_see.tolist()


def test_the_clean_copy_is_causal_and_blind_to_noise(model):
    scaffold = torch.arange(12, 20)[None]
    first, second = (
        one_pass(model, words, torch.randn(1, 8, 32), 0 * scaffold)[1]
        for words in (scaffold, scaffold + (torch.arange(8) == 5))
    )
    assert (first != second).any(-1)[0].tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("prompt", "Lily found", "Tom found"),
        ("prompt", "Lily found", "Lily lost"),
        ("pattern", "The _ was", "A _ was"),
        ("pattern", "_ _ _ in _", "_ _ _ was _"),  # just past the first block
        ("keywords", "dog", "cat"),
        ("ending", "A dog.", "A cat."),
    ],
)
def test_the_first_pass_reads_what_was_given(model, name, first, second):
    asks = [((text,), {}) if name == "prompt" else ((), {name: text}) for text in (first, second)]
    ys = [denoise(model, *prompt, given=given, steps=1)[0][1][0, 3] for prompt, given in asks]
    assert not torch.allclose(*ys)


def test_a_pinned_slot_is_read_as_its_word_and_not_as_noise(model):
    scaffold, y = torch.arange(12, 16)[None], torch.randn(1, 4, 32, generator=rng())
    template = toy.lay_out(model, "Lily")[0]
    before = one_pass(model, scaffold, y, 0 * scaffold, template=template)[0]
    for slot, is_read in [(1, False), (2, True)]:
        other = y + (torch.arange(4) == slot)[:, None]
        after = one_pass(model, scaffold, other, 0 * scaffold, template=template)[0]
        assert torch.equal(after, before) != is_read


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("lag", "buffer", "passes"),
    [(0, 9, 4), (1, 9, 8), (3, 9, 16), (4, 9, 20), (1, 2, 12), (0, 2, 12)],
)
def test_every_cached_pass_equals_the_pass_of_training(
    model, monkeypatch, lag, buffer, passes, fixed
):
    shapes, call = [], sfdiff.BlockBuffer.__call__
    given = {"pattern": "_ " * 15}
    prompt = "Lily found a dog. Tom saw the"  # with the pattern, one given block and five more

    def run(network, _, *arguments):
        shapes.append([argument.shape for argument in arguments[:7]])
        return network(*arguments)

    def checked(self, draft, stories, at):
        (context, forecast), active = call(self, draft, stories, at), at[1]
        slots, stop = torch.arange(active.stop), active.stop
        group_start = torch.where(slots < active.start, 0, active.start)[None]
        template = toy.lay_out(model, prompt, **given)[0]
        whole = one_pass(
            model,
            draft.guess[:, :stop],
            draft.y[:, :stop],
            group_start,
            draft.r((slice(None), slice(stop))),
            template,
            self.words,
        )
        ripe = active.start + int((draft.r(at) >= sfdiff.RIPE).sum())
        assert_close(context, whole[0][:, active], atol=1e-4, rtol=0)
        assert_close(forecast[:, :ripe], whole[1][:, :ripe], atol=1e-4, rtol=0)
        return context, forecast

    monkeypatch.setattr(sfdiff, "run", run)
    monkeypatch.setattr(sfdiff.BlockBuffer, "__call__", checked)
    drafts = denoise(model, prompt, given=given, steps=4, lag=lag, buffer=buffer, compile=fixed)
    assert len(drafts) == len(shapes) == passes
    assert max(shape[1][1] for shape in shapes) <= 4 * buffer
    if fixed and lag:
        assert all(shape == shapes[0] for shape in shapes)


def test_finished_slots_come_from_the_cache_and_rough_guesses_are_not_read(model):
    rows = []
    model.scaffolder.layers[0].register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[1]))
    denoise(model, given={"pattern": "_ " * 12}, steps=3, lag=3)
    # The running block, with its clean copy at the last step, and once more when it has finished.
    assert rows == [4, 4, 8] + [8, 4, 8] * 3


def draft_of(model, stories):
    template, limits = toy.lay_out(model, *[""] * stories)
    return sfdiff.Draft(template, limits.words, sfdiff.signal_levels(3), model.config)


def test_blocks_behind_an_end_wait_and_go_on_if_it_is_withdrawn(model):
    draft, passes = draft_of(model, 1), []
    for running in sfdiff.schedule(draft, Sampler(steps=3)):
        passes += map(list, running)
        draft.guess[0, 9], draft.guess[0, 17] = END if len(passes) < 5 else PAD, END
    assert passes == [[0], [0, 1], [0, 1, 2], [1, 2], [2], [3], [3, 4], [3, 4], [4]]


def test_in_a_batch_each_story_runs_only_its_own_blocks(model):
    draft = draft_of(model, 3)
    draft.guess[[0, 1, 2], [5, 9, 5]] = END
    assert list(sfdiff.schedule(draft, Sampler(steps=3))) == [
        {range(1): [0, 1, 2]},
        {range(2): [0, 1, 2]},
        {range(2): [0, 2], range(3): [1]},
        {range(1, 2): [0, 2], range(1, 3): [1]},
        {range(2, 3): [1]},
    ]


def test_a_story_in_a_batch_is_planned_as_it_would_be_alone(bundled):
    prompts = ["Tom lost his hat.", "The end", "Once upon a time", "They all went home and slept."]
    together = denoise(bundled, *prompts, noise=0)[-1][0].tolist()
    for prompt, ours in zip(prompts, together, strict=True):
        (alone,) = denoise(bundled, prompt, noise=0)[-1][0].tolist()
        assert ours[: ours.index(END)] == alone[: alone.index(END)]
    assert len({plan.index(END) // bundled.config.block for plan in together}) > 1


def test_a_slot_keeps_its_noise_and_forgets_its_earlier_guesses(model):
    """With one word allowed, û is known, and what is left of y is the noise."""
    given = {"pattern": "_ _ _", "choices": [["dog"]] * 3}
    u = model.scaffolder.candidates().u[model.vocabulary.ids["dog"]]
    drafts = denoise(model, given=given, steps=3, lag=0, noise=0.5)
    noises = [
        (y[0, 1:4] - r**2 * u) / r**0.5 for (_, y), r in zip(drafts, (1, 2.5, 4), strict=True)
    ]
    assert_close(noises[1:], noises[:-1], atol=1e-4, rtol=0)
    assert noises[0].std().item() == pytest.approx(0.5, abs=0.1)


def test_advice_comes_from_the_slot_before_and_ignores_the_topic():
    forecast, guess = torch.randn(1, 8, 5, generator=rng()), torch.full((1, 8), 20)
    r = torch.tensor([5.0, 4, 3, 2])
    advice = sfdiff.advice(forecast, guess, slice(4, 8), r)
    assert_close(advice, r[:, None] / 5 * (forecast - forecast.mean(1))[:, 3:7])
    assert_close(sfdiff.advice(forecast + torch.arange(5.0), guess, slice(4, 8), r), advice)


@pytest.mark.parametrize("start", [0, 4])
def test_rough_guesses_give_no_advice(start):
    forecast, guess = torch.randn(1, 8, 5, generator=rng()), torch.full((1, 8), 20)
    r, is_rough = torch.full((8 - start,), sfdiff.RIPE - 0.1), torch.arange(8)[:, None] >= start
    advice = sfdiff.advice(forecast, guess, slice(start, 8), r)
    assert_close(sfdiff.advice(forecast + is_rough, guess, slice(start, 8), r), advice)
    assert advice[0, 0].any() == (start > 0) and not advice[0, 1:].any()


@pytest.mark.parametrize("aid", ["advice", "steady_step", "mute", "repeat_penalty", "end_penalty"])
def test_each_aid_changes_the_default_and_none_changes_plain_ddpm(model, monkeypatch, aid):
    def plans():
        return [model.plan(n=4, seed=0, steps=3, plain=plain) for plain in (False, True)]

    before, original = plans(), getattr(sfdiff, aid)
    monkeypatch.setattr(sfdiff, aid, lambda *arguments: -9 * original(*arguments))
    after = plans()
    assert before[0] != after[0] and before[1] == after[1]


@pytest.mark.parametrize("count", [0, 1, 2, 11])
def test_muted_noise_favours_none_of_the_words_and_is_otherwise_unchanged(count):
    epsilon, u = torch.randn(64, 32, generator=rng()), torch.eye(32)[:count]
    muted = sfdiff.mute(epsilon, u)
    assert_close(muted @ u.T, (epsilon @ u.T).mean(1, keepdim=True).expand(-1, count))
    assert_close(muted[:, count:], epsilon[:, count:])


def test_muting_keeps_a_lone_characters_pronoun(bundled, monkeypatch):
    def wrong():
        plans = bundled.plan("Ben had a secret.", n=32, seed=0)
        return sum(word.lower() == "she" for plan in plans for word in plan[:24])

    muted = wrong()
    monkeypatch.setattr(sfdiff, "mute", lambda epsilon, _: epsilon)
    assert 2 * muted < wrong()


@pytest.mark.parametrize("mark", [sfdiff.PERIOD, OPEN_QUOTE])
def test_an_echo_is_a_use_since_the_last_mark(monkeypatch, mark):
    monkeypatch.setattr(sfdiff, "REPEAT_PENALTY", 0)
    guess, words = torch.tensor([[20, mark, 21, 22, 23]]), torch.tensor([mark, 20, 21, 22, 23])
    echoes = sfdiff.repeat_penalty(guess, slice(1, 5), words)[0] / sfdiff.ECHO_PENALTY
    assert [words[row == 1].tolist() for row in echoes] == [[20], [], [21], [21, 22]]


def test_the_repeat_penalty_counts_a_words_recent_uses_but_no_marks(monkeypatch):
    monkeypatch.setattr(sfdiff, "ECHO_PENALTY", 0)
    guess = torch.tensor([[20] + [sfdiff.PERIOD] * (sfdiff.RECENT - 3) + [21, 22, 21, 20]])
    words, last = torch.tensor([sfdiff.PERIOD, 20, 21, 23]), slice(sfdiff.RECENT, sfdiff.RECENT + 2)
    uses = sfdiff.repeat_penalty(guess, last, words) / sfdiff.REPEAT_PENALTY
    assert uses.tolist() == [[[0, 1, 1, 0], [0, 0, 2, 0]]]


def test_the_end_penalty_lengthens_plans(bundled, monkeypatch):
    longer = bundled.plan(n=32, seed=0)
    monkeypatch.setattr(sfdiff, "END_PENALTY", 0)
    assert sum(map(len, longer)) > 1.05 * sum(map(len, bundled.plan(n=32, seed=0)))


def test_the_end_penalty_turns_into_a_bonus_in_a_long_story():
    penalty = sfdiff.end_penalty(slice(16, 2 * sfdiff.LONG), torch.tensor([END, 20]))
    assert penalty[:, 0].sign().tolist() == [1] * (sfdiff.LONG - 16) + [0] + [-1] * (
        sfdiff.LONG - 1
    )
    assert not penalty[:, 1].any()


def test_a_story_is_overrun_once_the_chance_of_reaching_a_sentence_is_small():
    """A forecast of 0 gives END and the one other word even chances, at each sentence end."""
    words = sfdiff.Candidates(torch.zeros(2), torch.zeros(2, 1), torch.tensor([[1.0], [0.0]]))
    guess, forecast = torch.tensor([[20, sfdiff.PERIOD] * 8] * 3), torch.zeros(3, 16, 1)
    forecast[1, 3] = 9  # all but sure of END
    kind = torch.zeros_like(guess)
    kind[2, :5] = 1  # as before a wanted keyword, where END is banned
    bans = torch.tensor([[0, 0], [-torch.inf, 0]])
    limits = sfdiff.Limits(torch.tensor([END, 20]), bans, kind, None)
    kept = (~sfdiff.overrun(forecast, guess, words, limits)).sum(1)
    assert kept.tolist() == [10, 4, 14]  # ½⁵ is the first power under OVERRUN


def test_an_overrun_plan_is_cut_after_a_sentence_unless_it_is_plain(bundled, monkeypatch):
    def plans(chance, **how):
        monkeypatch.setattr(sfdiff, "OVERRUN", chance)
        return bundled.plan(keywords="dog cake", n=8, seed=0, **how)

    whole, cut = plans(0), plans(0.99)
    assert sum(map(len, cut)) < 0.9 * sum(map(len, whole))
    assert all("cake" in plan and plan[-1] in '.!?"' for plan in cut)
    assert plans(0, plain=True) == plans(0.99, plain=True)


def test_the_likeliest_sequence_with_paired_quotes_is_chosen():
    def is_paired(words):
        marks = [word for word in words if word != 20]
        return marks == [OPEN_QUOTE, CLOSE_QUOTE] * (len(marks) // 2)

    chance = random.Random(0)
    for _ in range(30):
        slots = [
            [(word, -chance.random()) for word in (OPEN_QUOTE, CLOSE_QUOTE, 20)] for _ in range(5)
        ]
        paths = [p for p in itertools.product(*slots) if is_paired([word for word, _ in p])]
        best = max(paths, key=lambda path: sum(score for _, score in path))
        assert sfdiff.pair_quotes(slots) == [word for word, _ in best]
    assert sfdiff.pair_quotes([[(OPEN_QUOTE, 0)], [(20, 0)]]) == [OPEN_QUOTE, 20, CLOSE_QUOTE]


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
