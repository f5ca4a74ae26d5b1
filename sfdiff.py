"""Scaffold-and-Fill Diffusion (SF-Diff): plan a story's keywords, then write around them.

    text      One day , Lily found a red ball in the park .
    scaffold      day   Lily             ball        park .     the keywords
    pattern   One _   , _    found a red _    in the _    _     the filler words, and blanks

              +------------+                        +--------+
    noise --> | scaffolder | --> day Lily ball ...  | filler | --> One day, Lily found ...
              +------------+     `----------------> +--------+
              diffusion: many slots in a pass       a GPT: a word of every sentence in a pass

A *word* is a token, punctuation included. A *keyword* is any word that goes in the scaffold, where
its place is a *slot*. A *block* is a run of slots, and a *pass* is one call of a network.
§ and Eq. refer to Hilal Limo's "Scaffold-and-Fill Diffusion" (2025).

Shapes: B stories, K slots (C clean, N noisy), T words, V vocabulary, D network width, H heads,
E width of a diffused vector.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
import random
import re
import time
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["SFDiff", "Story", "load"]

# ------------------------------------------------------------------------------------------------
# 1. The whole method: plan, then fill


class SFDiff(nn.Module):
    def __init__(self, config: Config, tags: dict[str, str]):
        super().__init__()
        self.config, self.vocabulary = config, Vocabulary(tags, config.keyword_tags)
        self.scaffolder = Scaffolder(config, len(self.vocabulary.words))
        self.filler = Filler(config, self.vocabulary.is_keyword)

    def generate(self, prompt: str = "", *, watch: Watch = None, **options: Any) -> list[Story]:
        """Tell `n` stories. A request that cannot be met raises ValueError.

        The options are `n`, what to say (see `Request`) and how to sample it (see `Sampler`).
        After each pass, `watch` gets the stage's name and the first story's slots or sentences.
        """
        stories: list[Story] = []
        for requests, sampler in read_options(self.vocabulary, prompt, options):
            # One story gains little by bfloat16, and in float32 its seed repeats elsewhere.
            with torch.inference_mode(), autocast(self.device, enabled=len(requests) > 1):
                stories += self.tell(requests, sampler, None if stories else watch)
        return stories

    def tell(self, requests: list[Request], sampler: Sampler, watch: Watch) -> list[Story]:
        progress = Progress(requests, watch)
        rng = torch.Generator().manual_seed(sampler.seed)  # the CPU's, so that devices agree

        # Plan: diffusion turns noise into keywords, around those that the user gave.
        template, limits = lay_out(requests, self.config.block, self.device)
        for draft in denoise(self.scaffolder, template, limits, sampler, rng):
            progress.planned(draft)
        scaffolds = commit(draft)

        # Fill: the filler writes the other words, unless a pattern has already given them.
        if sampler.fill and not requests[0].pattern:
            prompts = pad([request.prompt_ids for request in requests]).to(self.device)
            plans = pad(scaffolds).to(self.device)
            for state in write(self.filler, prompts, plans, frequencies(self), sampler, rng):
                progress.filled(scaffolds[0], *state)
        return progress.stories(scaffolds)

    def plan(self, prompt: str = "", **options: Any) -> list[list[str]]:
        """Stop after the first stage: the scaffolds that `generate` would fill."""
        return [story.scaffold for story in self.generate(prompt, fill=False, **options)]

    def split(self, text: str) -> tuple[list[str], str]:
        """A text's scaffold, and its pattern with a blank for every content word."""
        return self.vocabulary.split(text)

    @property
    def device(self) -> torch.device:
        return self.scaffolder.log_prior.device

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and (scaffolder loss, filler loss) to report."""
        denoising, forecasting = self.scaffolder.losses(batch)
        filling = self.filler.loss(batch)
        return denoising + 0.3 * forecasting + filling, torch.stack([denoising, filling]).detach()


@dataclass(frozen=True)
class Config:
    width: int = 192  # D
    heads: int = 4  # H, a multiple of 4
    scaffolder_layers: int = 4
    filler_layers: int = 3
    diffusion_width: int = 32  # E
    block: int = 16  # slots in a block
    keyword_tags: tuple[str, ...] = ("noun",)  # the paper has noun, verb, adj and adv
    loss: str = "ce"  # cross-entropy; "eps" is the paper's Eq. 1


@dataclass(frozen=True)
class Sampler:
    steps: int = 6  # for each block
    lag: int = 1  # passes between the starts of two blocks
    buffer: int = 256  # the most blocks that run at once
    guidance: float = 1.0  # see `advice`
    noise: float = 0.87  # the scaffolder's temperature
    plain: bool = False  # DDPM, without aids. Guidance is then 0 and noise 1, unless given
    temperature: float = 0.6  # the filler's
    compile: bool = False  # give passes fixed shapes, and compile them
    fill: bool = True  # `plan` stops before the filler
    seed: int = 0


# ------------------------------------------------------------------------------------------------
# 2. Gaussian diffusion over keyword embeddings (§3.2)
#
# Diffusion learns to guess a word from a noisy hint. It generates by guessing, adding the guess to
# the hint, and guessing again, in all slots at once. The neighbours' hints make the guesses agree.
#
# Each word has a learned unit vector u, its embedding. A noisy slot holds u at signal level r:
#
#     y = r²·u + r·ε,  ε ~ N(0, I)         r = 0 says nothing; r = 5 all but names the word
#
# Think of y as the sum of r² noisy looks at u, each of them u + ε. Bayes' rule is then one line:
# log p(word | y) = log p(word) + y·u + constant. We call that the *evidence*. The network adds the
# *context*: how well each word suits the other slots. docs/method.md derives this from the paper.

MAX_SIGNAL = 5.0


def add_noise(u: Tensor, r: Tensor, epsilon: Tensor) -> Tensor:
    """The forward process: from clean vectors, (B, K, E), to noisy ones."""
    return r[..., None] ** 2 * u + r[..., None] * epsilon


class Candidates(NamedTuple):
    """The words that slots choose among. A shorter list saves time, so V varies."""

    log_prior: Tensor  # (V,)
    u: Tensor  # (V, E) unit vectors
    table: Tensor  # (V, D) the network's own embeddings

    def evidence(self, y: Tensor) -> Tensor:
        return F.linear(y, self.u, self.log_prior)  # (B, N, V) log p(word) + y·u

    def logits(self, context: Tensor, y: Tensor) -> Tensor:
        return F.linear(context, self.table) + self.evidence(y)  # (B, N, V)


def epsilon_error(u_hat: Tensor, u: Tensor, r: Tensor) -> Tensor:
    """Eq. 1, ‖ε − ε_θ‖². A guess û implies ε_θ = (y − r²·û)/r, which is off by r·(u − û)."""
    return r**2 * (u_hat - u).square().sum(-1)


def reverse_step(y: Tensor, u_hat: Tensor, r: Tensor, next_r: Tensor, epsilon: Tensor) -> Tensor:
    """A DDPM's step: take the looks that lie between r and next_r, with û standing in for u.

    ε tips a slot towards one word. û is a mean over all words, which leaves the slot free to
    change until its neighbours are clear too.
    """
    looks = (next_r**2 - r**2)[..., None]
    return y + looks * u_hat + looks.sqrt() * epsilon


def signal_levels(steps: int) -> Tensor:
    """r before and after each step. Little is decided below 1, and little changes above 4."""
    return F.pad(torch.linspace(1, 4, steps), (1, 0))


# ------------------------------------------------------------------------------------------------
# 3. The scaffolder: its network, its training, MultiBD's schedule, and the sampler

GAP = 4  # a slot is shown this many words of the pattern before it


class Template(NamedTuple):
    """What a user gave (§4), as the scaffolder reads it. PAD means "not given" throughout."""

    pinned: Tensor  # (B, K) keywords that are fixed in their slots
    gaps: Tensor  # (B, K, GAP) the pattern just before each slot
    wanted: Tensor  # (B, MAX_WANTED) keywords pinned further on, which early blocks cannot see


class Scaffolder(nn.Module):
    log_prior: Tensor

    def __init__(self, config: Config, size: int):
        super().__init__()
        self.config = config
        self.register_buffer("log_prior", torch.zeros(size))  # log p(word): see data.log_prior
        # Eq. 1 would pull all embeddings to one point, so under it they stay as drawn.
        self.directions = nn.Parameter(
            torch.randn(size, config.diffusion_width) * 0.2, requires_grad=config.loss == "ce"
        )
        self.word_table = nn.Embedding(size, config.width)
        self.gap_table = nn.Embedding(size, config.width // GAP, padding_idx=PAD)
        self.noise_in = nn.Linear(config.diffusion_width + 16, config.width)
        self.wanted_in = zero_linear(config.width, config.width)
        self.ahead_in = zero_linear(2 * config.width, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.scaffolder_layers))
        self.head, self.next_head = Head(config), Head(config)

    def candidates(
        self, words: Tensor | slice = slice(None), log_weight: Tensor | int = 0
    ) -> Candidates:
        u = F.normalize(self.directions[words], dim=1)
        return Candidates(self.log_prior[words] + log_weight, u, self.word_table.weight[words])

    def hints(self, template: Template) -> Tensor:
        """(B, K, D) for each slot: its gap, what is given of the next two, and the wanted words."""
        gaps = self.gap_table(template.gaps).flatten(2)
        pinned = self.word_table(template.pinned) * (template.pinned != PAD)[..., None]
        wanted = self.word_table(template.wanted) * (template.wanted != PAD)[..., None]
        given = F.pad(gaps + pinned, (0, 0, 0, 2))
        ahead = self.ahead_in(torch.cat([given[:, 1:-1], given[:, 2:]], -1))
        return gaps + ahead + self.wanted_in(wanted.sum(1, keepdim=True))

    def forward(
        self,
        clean: Tensor,  # (B, C) the clean copy of the scaffold
        y: Tensor,  # (B, N, E) the noisy copy
        r: Tensor,  # (B, N)
        pinned: Tensor,  # (B, N)
        slots: Tensor,  # (C + N,) the slot numbers of both copies
        hints: Tensor,  # (B, C + N, D)
        mask: Tensor,
        words: Candidates,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The context of each noisy slot, and each clean slot's forecast of the slot after it."""
        # A noisy slot enters as the average of the words it may be, judging by y alone,
        # plus y itself (scaled to a steady size) and r (as cosines, like a position).
        x = words.evidence(y).detach().softmax(-1) @ words.table  # (B, N, D)
        level = torch.cos(r[..., None] * torch.linspace(0.2, 4, 16, device=y.device))
        x = x + self.noise_in(torch.cat([y / (1 + r[..., None] ** 2), level], -1))
        x = torch.where(pinned[..., None] == PAD, x, self.word_table(pinned))

        x = torch.cat([self.word_table(clean), x], 1) + hints  # (B, C + N, D)
        rotation = rotary(slots[None], self.config)
        for i, layer in enumerate(self.layers):
            x = layer(x, rotation, mask, cache and cache.layer(i))
        count = clean.shape[1]
        return self.head(x[:, count:]), self.next_head(x[:, :count])  # (B, N, D), (B, C, D)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The denoising loss, and a GPT's loss on the clean copy."""
        scaffold, template, noise = batch.scaffold, batch.template, batch.noise
        words = self.candidates(*batch.for_slots)
        targets = torch.searchsorted(batch.for_slots.words, scaffold)  # (B, K) among the candidates
        u = F.embedding(targets, words.u)  # (B, K, E)
        y = add_noise(u, noise.r, noise.epsilon)
        slots = torch.arange(scaffold.shape[1], device=scaffold.device)
        mask = scaffolder_mask(slots, slots, noise.group_start, self.config)
        both = slots.repeat(2), self.hints(template).repeat(1, 2, 1)
        context, forecast = self(scaffold, y, noise.r, template.pinned, *both, mask, words)

        counts = (scaffold != PAD) & (template.pinned == PAD)  # (B, K) the slots to be guessed
        logits = words.logits(context, y)  # (B, K, V)
        if self.config.loss == "ce":
            errors = cross_entropy(logits, targets)
        else:
            errors = epsilon_error(logits.softmax(-1) @ words.u, u, noise.r)
        following = F.linear(forecast[:, :-1], words.table, words.log_prior)
        return mean(errors, counts), mean(cross_entropy(following, targets[:, 1:]), counts[:, 1:])


def draw_noise(stories: int, slots: int, config: Config, rng: torch.Generator) -> Noise:
    """Noise for training, which has to look like what sampling will meet (MultiBD's MultiTF).

    Sampling works on a *group* of consecutive blocks, of which the earlier are nearer to done.
    So we cut each scaffold into random groups, and let r fall within each:

        starts a group   yes  no   no   yes  no
        first block      0    0    0    3    3
        r                4.1  2.0  0.3  3.5  1.2
    """
    shape = stories, slots // config.block  # (B, blocks)
    starts_group = torch.rand(shape, generator=rng) < torch.rand(stories, 1, generator=rng)
    first_block = (starts_group * torch.arange(shape[1])).cummax(1).values
    r = MAX_SIGNAL * torch.rand(shape, generator=rng)
    r = r.gather(1, (first_block * 2 * MAX_SIGNAL - r).argsort(1))  # by group, then by falling r
    r = r.repeat_interleave(config.block, 1)  # (B, K)
    r = (r + 0.3 * torch.randn(r.shape, generator=rng)).clamp(min=0)  # some neighbours are clearer
    epsilon = torch.randn(stories, slots, config.diffusion_width, generator=rng)
    return Noise(r, epsilon, config.block * first_block.repeat_interleave(config.block, 1))


def scaffolder_mask(clean: Tensor, noisy: Tensor, group_start: Tensor, config: Config) -> Tensor:
    """What is added to attention scores. `clean` and `noisy` are the slot numbers of two copies.

    A group needs the slots before it clean, and its own noisy. With both copies side by side, as
    in BD3-LM, one pass trains every group. For blocks a, b, c in groups (a) (b c), row sees column:

                 clean        noisy
                 a a b b c c  a a b b c c
        clean a  x . . . . .  . . . . . .    The clean copy is causal, like a GPT. It never
              a  x x . . . .  . . . . . .    sees noise, so its keys and values can be cached.
              :
        noisy a  . . . . . .  x x . . . .    A noisy slot sees the clean copy before its group,
              b  x x . . . .  . . x x . .    and the noisy blocks of its group up to its own.
              c  x x . . . .  . . x x x x    It never sees its own answer.
    """
    stories, start = len(group_start), group_start[:, :, None]
    clean_rows = F.pad(clean <= clean[:, None], (0, len(noisy))).expand(stories, -1, -1)
    not_later = noisy // config.block <= noisy[:, None] // config.block
    noisy_rows = torch.cat([clean < start, (noisy >= start) & not_later], 2)
    visible = torch.cat([clean_rows, noisy_rows], 1)  # (B, C + N, C + N)

    # A bias that speeds up learning: three heads in four favour the previous or nearby slots.
    slots = torch.cat([clean, noisy])
    d = (slots[:, None] - slots).float()
    bias = torch.stack([(d - 1).abs(), 0.3 * d.abs(), 0.05 * d.abs(), 0 * d])
    bias = bias.repeat(config.heads // 4, 1, 1)
    return torch.where(visible[:, None], -bias, -math.inf)  # (B, H, C + N, C + N)


def running_set(taken: list[int], needed: int, sampler: Sampler) -> range:
    """MultiBD (arXiv 2606.29215): the blocks that step now, given the steps that each has taken.

    A block starts `lag` passes after the one before it, once the buffer has room. More lag gives
    it clearer predecessors, and costs passes. With four steps, and time running to the right:

                 lag 0: all at once    lag 2: MultiBD      lag 4 = steps: SingleBD
        block a  1234                  1234====            1234========
        block b  1234                  ..1234==            ....1234====    = is done, and cached
        block c  1234                  ....1234            ........1234    . is not begun
    """
    done, ready = taken.count(sampler.steps), 1 + sum(n >= sampler.lag for n in taken)
    return range(done, min(ready, done + sampler.buffer, needed))


def denoise(
    scaffolder: Scaffolder,
    template: Template,
    limits: Limits,
    sampler: Sampler,
    rng: torch.Generator,
) -> Iterator[Draft]:
    """Turn noise into scaffolds. Yields the draft as it starts, and again after every pass."""
    words = scaffolder.candidates(limits.words)
    draft = Draft(template, limits.words, signal_levels(sampler.steps), scaffolder.config)
    network = BlockBuffer(scaffolder, template, words, sampler)
    yield draft

    for passes, running in enumerate(schedule(draft, sampler)):
        if sampler.plain or passes == 0:
            epsilon = sampler.noise * torch.randn(draft.y.shape, generator=rng).to(draft.y.device)
            epsilon = epsilon if sampler.plain else mute(epsilon, words.u[limits.is_pronoun])
        for blocks, stories in running.items():  # the stories of a batch differ in length
            rows, active = at = draft.locate(stories, blocks)
            y, r, next_r, guess = draft.y[at], draft.r(at), draft.r(at, 1), draft.guess[rows]

            # Guess each slot's word: the context, plus the evidence, less what is ruled out.
            context, forecast = network(draft, stories, at)
            context = context + sampler.guidance * advice(forecast, guess, active, r)
            logits = words.logits(context, y) + limits.bans[limits.kind[at]]  # (B, N, V)

            # Step towards û, the mean of that guess.
            if sampler.plain:
                next_y = reverse_step(y, logits.softmax(-1) @ words.u, r, next_r, epsilon[at])
            else:
                logits -= repeat_penalty(guess, active, limits.words)
                logits -= end_penalty(active, limits.words)
                next_y = steady_step(logits.softmax(-1) @ words.u, next_r, epsilon[at])
            draft.update(at, next_y, logits + (next_y - y) @ words.u.T)  # with the new evidence
        yield draft

    if not sampler.plain:
        draft.guess.masked_fill_(overrun(network.forecast, draft.guess, words, limits), END)


# A scaffolder this small samples poorly by plain DDPM, so it has some aids. docs/results.md
# switches off each in turn.

RIPE = 1.5  # a signal level
REPEAT_PENALTY, ECHO_PENALTY, END_PENALTY = 0.35, 5.0, 2.5  # in logits
RECENT, LONG = 32, 128  # in slots
OVERRUN = 0.05  # a probability


def steady_step(u_hat: Tensor, next_r: Tensor, epsilon: Tensor) -> Tensor:
    """Noise the newest guess afresh, with less noise than in training, and always the same ε.

    A DDPM's y keeps every early guess, and its late noise tips a slot when the neighbours can no
    longer follow. Here ε is a slot's lasting taste, and the passes seek a plan that suits them all.
    """
    return next_r[..., None] ** 2 * u_hat + next_r[..., None].sqrt() * epsilon


def mute(epsilon: Tensor, u: Tensor) -> Tensor:
    """ε, less the part that tells some words apart, so that the context alone chooses among them.

    We mute the pronouns, (P, E). Chance may pick a story's animal, but not whether Tom is "she".
    """
    apart = (u[1:] - u[:1]).cpu()  # (P − 1, E) the differences between their embeddings
    return epsilon - epsilon @ (apart.pinverse() @ apart).to(epsilon.device)  # a projection


def advice(forecast: Tensor, guess: Tensor, active: slice, r: Tensor) -> Tensor:
    """Guidance, (B, N, D). The clean copy reads the last pass's guesses as a GPT would, and knows
    better than the denoiser what follows what. So a slot heeds the one before it, as r rises.
    Below r = RIPE a guess is too rough to help, and time is saved by not reading it.

    Both know the story's topic, and counted twice it would take the story over. Taking away the
    story's mean forecast leaves only what is particular to this place.
    """
    known = ((guess != PAD) & (guess != END))[:, : active.stop, None]  # (B, K, 1)
    known[:, active] &= r[..., None] >= RIPE
    topic = (forecast * known).sum(1, keepdim=True) / known.sum(1, keepdim=True).clamp(min=1)
    particular = F.pad((forecast - topic) * known, (0, 0, 1, 0))  # each slot's goes to the next
    return (r / MAX_SIGNAL)[..., None] * particular[:, active]


def repeat_penalty(guess: Tensor, active: slice, words: Tensor) -> Tensor:
    """(B, N, V). Each use of a word makes it likelier, and with little noise that runs away.
    An echo within a sentence costs more: its slots all want the same word, as in "Tom and Tom".
    """
    recent = F.pad(guess, (RECENT, 0)).unfold(1, RECENT, 1)[:, active]  # (B, N, RECENT)
    column = torch.searchsorted(words, recent.contiguous()).clamp(max=len(words) - 1)
    is_mark = is_among(recent, (*SENTENCE_ENDS, OPEN_QUOTE))
    is_echo = is_mark.cumsum(2) == is_mark.sum(2, keepdim=True)  # no mark comes after it
    costs = (REPEAT_PENALTY + ECHO_PENALTY * is_echo) * ((words[column] == recent) & ~is_mark)
    return costs.new_zeros(*recent.shape[:2], len(words)).scatter_add_(2, column, costs)


def end_penalty(active: slice, words: Tensor) -> Tensor:
    """(N, V). END is one word and going on is many, so with little noise END wins too early.
    But in a LONG story it is seldom the likeliest word, so there the penalty turns into a bonus.
    """
    slots = torch.arange(active.start, active.stop, device=words.device)
    return END_PENALTY * (1 - slots[:, None] / LONG) * (words == END)


def overrun(forecast: Tensor, guess: Tensor, words: Candidates, limits: Limits) -> Tensor:
    """(B, K) the slots that the next-keyword head would seldom have reached without an END.

    A slot may settle on a word before it learns that the story is over, and the rest then rambles.
    """
    at = F.pad(is_among(guess, tuple(END_MARKS)), (1, -1))  # (B, K) where a sentence starts
    logits = F.linear(forecast.roll(1, 1)[at], words.table, words.log_prior)
    chances = (logits + limits.bans[limits.kind[at]]).softmax(-1)  # (sentences, V)
    goes_on = torch.ones_like(forecast[..., 0])
    goes_on[at] = 1 - chances[:, limits.words == END].sum(1)
    return goes_on.cumprod(1) < OVERRUN


# ------------------------------------------------------------------------------------------------
# 4. The filler (§3.3): writes the pattern, for all sentences at once
#
# At each step it says a filler word, or BLANK for "the next keyword goes here". So it cannot drop,
# reorder or invent a keyword. The scaffold shows where each sentence starts, so none has to wait.

LOOKAHEAD = 4  # beside the last word, the filler's input has this many coming keywords
STRIDE = 32  # word w of sentence s has the rotary position s·STRIDE + w; few sentences overlap


class Inputs(NamedTuple):
    """As in a GPT, each place is fed a word and predicts the next. All are (B, T)."""

    word: Tensor
    cursor: Tensor  # the slot of the next keyword
    position: Tensor  # where the word stands in the story, for `rotary`


def filler_inputs(words: Tensor, is_slot: Tensor, prompt_length: Tensor) -> tuple[Inputs, Tensor]:
    """Known text, (B, T), and a mask that shows it in the order in which the filler writes.

    turn   -2       -1    0      1      2     3        A word sees every word whose turn is
           <begin>  One   day    ,      Lily  ran      not later than its own. The prompt here
                          .      She    saw   a        is "One day". Each later sentence starts
                          .      It     was            from the mark that ends the one before.
    """
    index = torch.arange(words.shape[1], device=words.device)
    is_end, last_given = is_among(words, SENTENCE_ENDS), prompt_length[:, None] - 1
    sentence, column = is_end.cumsum(1), index - (index * is_end).cummax(1).values
    turn = torch.where(sentence <= sentence.gather(1, last_given), index - last_given, column)
    mask = (turn[:, None, :] <= turn[:, :, None]) & (words != PAD)[:, None, :]  # (B, T, T)
    return Inputs(words, is_slot.cumsum(1), sentence * STRIDE + column), mask[:, None]


class Filler(nn.Module):
    fillers: Tensor

    def __init__(self, config: Config, is_keyword: Sequence[bool]):
        super().__init__()
        self.config, is_filler = config, ~torch.tensor(is_keyword)
        self.register_buffer("fillers", is_filler.nonzero()[:, 0], False)  # logits' column -> id
        self.word_table = nn.Embedding(len(is_keyword), config.width)
        self.ahead_in = nn.Linear(LOOKAHEAD * config.width, config.width, bias=False)
        self.crosses: Any = nn.ModuleList(Attention(config) for _ in range(config.filler_layers))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.filler_layers))
        self.head = Head(config)

    def read(self, scaffold: Tensor, words: Tensor) -> Memory:
        windows = F.pad(scaffold, (0, LOOKAHEAD)).unfold(1, LOOKAHEAD, 1)  # (B, K + 1, LOOKAHEAD)
        ahead = self.ahead_in(self.word_table(windows).flatten(2))
        rotation = rotary(torch.arange(ahead.shape[1], device=ahead.device)[None], self.config)
        keys_and_values = [cross.keys_and_values(norm(ahead), rotation) for cross in self.crosses]
        mask = windows[:, None, None, :, 0] != PAD
        return Memory(ahead, keys_and_values, mask, self.word_table(words))

    def forward(
        self, inputs: Inputs, memory: Memory, mask: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """(B, T, fillers) logits of the next word of the pattern."""
        rows = torch.arange(len(mask), device=mask.device)[:, None]
        x = self.word_table(inputs.word) + memory.ahead[rows, inputs.cursor]  # (B, T, D)
        in_story = rotary(inputs.position, self.config)
        in_scaffold = rotary(inputs.cursor, self.config)
        for i, (cross, layer) in enumerate(zip(self.crosses, self.layers, strict=True)):
            x = x + cross(norm(x), in_scaffold, *memory.keys_and_values[i], memory.mask)
            x = layer(x, in_story, mask, cache and cache.layer(i))
        return F.linear(self.head(x), memory.table)

    def loss(self, batch: Batch) -> Tensor:
        """Eq. 2, with the pattern as the target: given as an input, it would hold the answers."""
        words, log_weight = batch.for_pattern
        logits = self(batch.inputs, self.read(batch.keywords, words), batch.mask) + log_weight
        errors = cross_entropy(logits, torch.searchsorted(words, batch.targets))  # (B, T)
        return mean(errors, batch.targets != PAD)


def write(
    filler: Filler,
    prompts: Tensor,  # (B, T)
    scaffold: Tensor,  # (B, K)
    frequency: Tensor,  # (V,) for `contrast`
    sampler: Sampler,
    rng: torch.Generator,
) -> Iterator[tuple[Inputs, Tensor]]:
    """After every pass, yield each sentence's next input, (B, K), and pattern, (B, K, passes).

    A sentence has the number of the slot before it. Its word is PAD once it has ended.
    """
    network = SentenceBuffer(filler, scaffold, sampler)
    word, cursor, position = network.start(prompts)
    pattern, frequency = word.new_zeros(*word.shape, 0), frequency.repeat(len(word), 1)

    while at := network.find_open(word, passes=pattern.shape[2]):
        logits = network(Inputs(word[at], cursor[at], position[at]))
        choice, keyword = torch.zeros_like(word), network.scaffold.gather(1, cursor)
        if not sampler.plain:
            logits = logits - twin_penalty(logits, pattern[at], word[at], keyword[at])
            logits = contrast(logits, frequency[:, filler.fillers][at[0]], sampler.temperature)
        choice[at] = filler.fillers[pick(logits, sampler.temperature, rng)]
        must_end = (keyword == END) | (pattern.shape[2] >= MAX_SENTENCE)
        choice = choice.masked_fill(must_end, BLANK).masked_fill(word == PAD, PAD)

        word = keyword.where(choice == BLANK, choice)
        word = word.masked_fill(is_among(word, SENTENCE_ENDS), PAD)
        cursor, position = cursor + (choice == BLANK), position + 1
        pattern = torch.cat([pattern, choice[..., None]], 2)
        frequency.scatter_add_(1, choice, USE * (choice != PAD))
        yield Inputs(word, cursor, position), pattern


# The filler's two aids.

CUTOFF, CONTRAST, USE, TWIN_PENALTY = 2.0, 0.4, 1 / 200, 3.0


def contrast(logits: Tensor, frequency: Tensor, temperature: float) -> Tensor:
    """Contrastive decoding (arXiv 2210.15097): of the likely words, favour the rare.

    A word is likely because it fits, or because it is common. A low temperature magnifies both,
    so every story would say "very happy". Each USE in a story makes a word less rare there.
    """
    is_unlikely = logits < logits.amax(-1, keepdim=True) - CUTOFF * temperature
    return (logits - CONTRAST * frequency.log()).masked_fill(is_unlikely, -math.inf)


def twin_penalty(logits: Tensor, pattern: Tensor, word: Tensor, keyword: Tensor) -> Tensor:
    """(B, sentences, fillers). Sentences choose unseen by each other, so two that have begun alike
    would go on alike, and the story would repeat itself. The later avoids the earlier's choice.
    """
    state = torch.cat([pattern, word[..., None], keyword[..., None]], 2)
    is_twin = (state[:, :, None] == state[:, None]).all(3).tril(-1) & (pattern.shape[2] > 0)
    return TWIN_PENALTY * (is_twin.float() @ logits.softmax(-1)).clamp(max=1)


# ================================================================================================
# Appendix. The method is above; what follows serves it.
#
# A. Layers: a GPT's, with rotary positions


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """Starts at zero, so that every layer starts as the identity."""
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(linear.weight)
    return linear


def rotary(positions: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """(B, T) positions -> the cosines and sines, (B, 1, T, D/H), that `rotate` applies."""
    half = config.width // config.heads // 2
    speeds = 2000 ** (torch.arange(half, device=positions.device) / -half)
    angles = positions[:, None, :, None] * torch.cat([-speeds, speeds])
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([second, first], -1) * sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.width, config.width, bias=False)
        self.key_value = nn.Linear(config.width, 2 * config.width, bias=False)
        self.out = zero_linear(config.width, config.width)

    def keys_and_values(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        k, v = self.key_value(x).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return rotate(norm(k), rotation), v  # (B, H, T, D/H) each

    def forward(
        self, x: Tensor, rotation: tuple[Tensor, Tensor], k: Tensor, v: Tensor, mask: Tensor
    ) -> Tensor:
        q = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)  # (B, H, T, D/H)
        read = F.scaled_dot_product_attention(rotate(norm(q), rotation), k, v, mask)
        return self.out(read.transpose(1, 2).flatten(2))  # (B, T, D)


class Layer(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.attention = Attention(config)
        self.up = nn.Linear(config.width, 4 * config.width, bias=False)
        self.down = zero_linear(4 * config.width, config.width)

    def forward(self, x: Tensor, rotation: Any, mask: Tensor, cached: Any = None) -> Tensor:
        h = norm(x)
        k, v = self.attention.keys_and_values(h, rotation)
        if cached is not None:  # store these among the earlier passes', and attend to them all
            keys, values, places = cached
            k = keys.index_copy_(2, places, k.to(v.dtype))[:, :, : mask.shape[-1]]
            v = values.index_copy_(2, places, v)[:, :, : mask.shape[-1]]
        x = x + self.attention(h, rotation, k, v, mask)
        return x + self.down(F.relu(self.up(norm(x))).square())


class Head(nn.Module):
    """(..., D) -> (..., D). A word's logit is its product with the row that embeds the word."""

    def __init__(self, config: Config):
        super().__init__()
        self.out = zero_linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(norm(x)) / math.sqrt(x.shape[-1])


def pick(logits: Tensor, temperature: float, rng: torch.Generator) -> Tensor:
    """Sample from softmax(logits / temperature). At temperature 0 that is the likeliest word."""
    total = (logits.float() / max(temperature, 1e-6)).softmax(-1).cumsum(-1)
    chance = torch.rand(*logits.shape[:-1], 1, generator=rng).to(total.device, non_blocking=True)
    return torch.searchsorted(total, (1 - chance) * total[..., -1:])[..., 0]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """(B, T). F.cross_entropy would first copy bfloat16 logits to float32, which is slow."""
    return -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0].float()


def mean(values: Tensor, counts: Tensor) -> Tensor:
    """The mean of the values that count, and 0 if none does."""
    return (values * counts).sum() / counts.sum().clamp(min=1)


def is_among(ids: Tensor, wanted: Sequence[int]) -> Tensor:
    return (ids[..., None] == upload(wanted, ids.device)).any(-1)


def upload(values: Sequence[float], device: torch.device) -> Tensor:
    return torch.tensor(values).to(device, non_blocking=True)  # the host need not wait for a GPU


def precision(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    # A CPU keeps a kernel for each shape of product. Ours vary, so they would fill gigabytes.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    is_half = enabled and precision(device) == torch.bfloat16
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, is_half)


def pad(rows: Sequence[Sequence[int]], length: int = 0, multiple: int = 1) -> Tensor:
    """Lists of ids as one (B, length) tensor, which is widened to fit the longest."""
    length = math.ceil(max(length, *map(len, rows)) / multiple) * multiple
    return torch.tensor([[*row] + [PAD] * (length - len(row)) for row in rows], dtype=torch.long)


# The bundles of tensors that the two networks take.


class Noise(NamedTuple):
    r: Tensor  # (B, K)
    epsilon: Tensor  # (B, K, E)
    group_start: Tensor  # (B, K) the first slot of the slot's group


class Memory(NamedTuple):
    """The scaffold as the filler reads it. It is computed once for each story."""

    ahead: Tensor  # (B, K + 1, D) each slot with the slots after it
    keys_and_values: list[tuple[Tensor, Tensor]]  # for each layer's cross-attention
    mask: Tensor  # (B, 1, 1, K + 1)
    table: Tensor  # (fillers, D) the words that it may say


class Shortlist(NamedTuple):
    """The words that a softmax covers in training: see data.shortlist."""

    words: Tensor  # (V,) rising ids
    log_weight: Tensor  # (V,) the weight is the number of words that each stands in for


class Batch(NamedTuple):
    scaffold: Tensor  # (B, K) the scaffolder's: END to the end of its last block, then PAD
    template: Template
    noise: Noise
    keywords: Tensor  # (B, K) the scaffold that the filler reads
    inputs: Inputs
    mask: Tensor
    targets: Tensor  # (B, T) after each input, the next word of the pattern
    for_slots: Shortlist
    for_pattern: Shortlist


# ------------------------------------------------------------------------------------------------
# B. What the two loops keep between passes

At = tuple[Tensor | slice, slice]  # some stories, and a run of their slots


def patience(batch: Tensor) -> int:
    """Passes between two looks at what has ended. A look makes the host wait for a GPU."""
    return 1 if len(batch) == 1 or batch.device == torch.device("cpu") else 4


def schedule(draft: Draft, sampler: Sampler) -> Iterator[dict[range, list[int]]]:
    """For each pass, the running sets and the stories that have each: see `running_set`.

    Blocks behind an END wait, and go on only if that guess changes. At lag 0 none waits.
    """
    running: dict[range, list[int]] = {}
    for passes in itertools.count():
        if is_fresh := not running or passes % patience(draft.y) == 0:
            lengths = draft.lengths(same=sampler.compile)  # in blocks
        running = {}
        for story, (steps, length) in enumerate(zip(draft.taken, lengths, strict=True)):
            waits = sampler.lag or length <= steps.count(sampler.steps)
            if blocks := running_set(steps, length if waits else len(steps), sampler):
                running.setdefault(blocks, []).append(story)
                steps[blocks.start : blocks.stop] = [steps[i] + 1 for i in blocks]
        if running:
            yield running
        elif is_fresh:
            return


class Cache:
    """Every layer's keys and values, (B, H, capacity, D/H) each."""

    def __init__(self, network: Any, stories: int):
        heads, layer = network.config.heads, network.layers[0].attention
        empty = layer.key_value(layer.out.weight[:0])  # has the precision that is in use
        shape = stories, heads, 0, network.config.width // heads
        self.tensors = [empty.new_zeros(shape) for _ in range(2 * len(network.layers))]

    def reserve(self, start: int, count: int, multiple: int = 64) -> int:
        """Send the next pass's keys and values to `count` places from `start` on. The capacity."""
        self.places = torch.arange(start, start + count, device=self.tensors[0].device)
        if (missing := start + count - self.tensors[0].shape[2]) > 0:
            more = 0, 0, 0, missing + -missing % multiple
            self.tensors = [F.pad(tensor, more) for tensor in self.tensors]
        return self.tensors[0].shape[2]

    def layer(self, i: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.tensors[2 * i], self.tensors[2 * i + 1], self.places

    def select(self, rows: Tensor | slice) -> Cache:
        part = copy.copy(self)
        part.tensors = [tensor[rows] for tensor in self.tensors]
        return part


@functools.cache
def compiled(forward: Callable[..., Any], on_cuda: bool) -> Callable[..., Any]:
    """A network's pass, whose last argument is its cache. On a GPU it becomes a CUDA graph, which
    launches all its kernels in one call. A graph may not change its inputs, so it gets a copy.
    """
    if not on_cuda:
        return torch.compile(forward, dynamic=False)

    @torch.compile(dynamic=False, mode="reduce-overhead")
    def graph(*arguments: Any) -> tuple[Any, list[Tensor]]:
        cache, own = arguments[-1], Cache.__new__(Cache)
        own.tensors, own.places = [tensor.clone() for tensor in cache.tensors], cache.places
        return forward(*arguments[:-1], own), own.tensors

    def replay(*arguments: Any) -> Any:
        result, changed = graph(*arguments)
        torch._foreach_copy_(arguments[-1].tensors, changed)
        return result

    return replay


def run(network: nn.Module, compile: bool, *arguments: Any) -> Any:
    if not compile:
        return network(*arguments)
    forward = compiled(type(network).forward, arguments[-1].places.is_cuda)
    try:
        with torch._dynamo.config.patch(cache_size_limit=64):  # one for each shape
            return forward(network, *arguments)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise ValueError(f"cannot compile: {first_line(error)}") from error


class Draft:
    """The scaffolds while they are denoised. Each slot keeps its few likeliest words."""

    def __init__(self, template: Template, words: Tensor, levels: Tensor, config: Config):
        self.pinned = pinned = template.pinned  # (B, K)
        self.words, self.levels, self.block = words, levels.to(pinned.device), config.block
        is_whole = (pinned != PAD).unflatten(1, (-1, self.block)).all(2).all(0)
        given = (len(levels) - 1) * is_whole.cumprod(0)  # leading blocks that need no step
        self.taken = [given.tolist() for _ in pinned]  # each block's steps, with the one under way
        self.rough = int((levels < RIPE).sum())  # so many steps start below RIPE
        self.y = torch.zeros(*pinned.shape, config.diffusion_width, device=pinned.device)
        self.steps = torch.zeros_like(pinned)
        self.options = pinned[..., None].repeat(1, 1, 4)  # PAD in a block that is not begun
        self.scores = torch.zeros(self.options.shape, device=pinned.device)  # log probabilities
        self.guess = self.options[..., 0]

    def r(self, at: Any, steps_on: int = 0) -> Tensor:
        """The signal levels of some slots, now or after more steps."""
        return self.levels[self.steps[at] + steps_on]

    def lengths(self, same: bool) -> list[int]:
        """The blocks up to each story's first END. A fixed shape needs the same for all."""
        ends = ((self.guess == END).cumsum(1) == 0).sum(1) // self.block + 1
        return (ends.max().expand_as(ends) if same else ends).clamp(max=len(self.taken[0])).tolist()

    def ripe(self, stories: list[int]) -> int:
        """How many slots `advice` may read in this pass. They come first."""
        return self.block * max(sum(n > self.rough for n in self.taken[i]) for i in stories)

    def locate(self, stories: list[int], blocks: range) -> At:
        rows = slice(None) if len(stories) == len(self.y) else upload(stories, self.y.device)
        return rows, slice(blocks.start * self.block, blocks.stop * self.block)

    def update(self, at: At, y: Tensor, logits: Tensor) -> None:
        scores, best = logits.log_softmax(-1).topk(min(4, len(self.words)))
        pinned, top = self.pinned[at][..., None], (*at, slice(best.shape[-1]))
        self.y[at] = y
        self.steps[at] += 1
        self.options[top] = self.words[best].where(pinned == PAD, pinned)
        self.scores[top] = scores.where(pinned == PAD, 0)


def commit(draft: Draft) -> list[list[int]]:
    """Each story's keywords up to its first END, as whole sentences with paired quote marks."""
    scaffolds = []
    scores = draft.scores.masked_fill(is_among(draft.options, (PAD, END)), -math.inf)
    for options, logp in zip(draft.options.tolist(), scores.tolist(), strict=True):
        length = [*(best for best, *_ in options), END].index(END)
        slots = [zip(*slot, strict=True) for slot in zip(options[:length], logp, strict=False)]
        scaffold = pair_quotes([[(w, p) for w, p in slot if p > -math.inf] for slot in slots])
        scaffolds.append(scaffold + [PERIOD] * (scaffold[-1] not in SENTENCE_ENDS) + [END])
    return scaffolds


def pair_quotes(slots: Sequence[Sequence[tuple[int, float]]]) -> list[int]:
    """Of each slot's (word, log probability), the likeliest sequence whose quote marks pair.

    Slots decide side by side, so their likeliest words need not. This is Viterbi's algorithm.
    """
    best: dict[bool, tuple[float, list[int]]] = {False: (0.0, [])}  # is a quote open? -> the best
    for options in slots:
        before, best = best, {}
        for (is_open, (total, path)), (word, score) in itertools.product(before.items(), options):
            misplaced = word == (OPEN_QUOTE if is_open else CLOSE_QUOTE)  # a user may insist
            state = word == OPEN_QUOTE or (is_open and word != CLOSE_QUOTE)
            longer = total + score - 1000 * misplaced, [*path, word]
            best[state] = max(best.get(state, longer), longer)
    return best[False][1] if False in best else [*best[True][1], CLOSE_QUOTE]


class BlockBuffer:
    """Runs the scaffolder on the running blocks, and reads the finished ones from a cache.

    To be compiled, it has `room` for a fixed number of slots, so that every pass has one shape.
    The idle ones come last, where the mask hides them from the others.
    """

    def __init__(self, network: Scaffolder, template: Template, words: Candidates, how: Sampler):
        self.network, self.words, self.hints = network, words, network.hints(template)
        self.forecast = torch.zeros_like(self.hints)  # (B, K, D)
        self.cache, self.cached = Cache(network, len(self.hints)), [0] * len(self.hints)
        blocks = min(how.buffer, math.ceil(how.steps / how.lag) if how.lag else MAX_SLOTS)
        self.room = min(blocks * network.config.block, MAX_SLOTS) if how.compile else 0

    def __call__(self, draft: Draft, stories: list[int], at: At) -> tuple[Tensor, Tensor]:
        """The context of the active slots, (B, N, D), and the ripe slots' forecasts so far."""
        (rows, active), start = at, min(self.cached[story] for story in stories)
        config, stop = self.network.config, max(active.stop, active.start + self.room)
        noisy = torch.arange(active.start, stop, device=draft.y.device)
        stop = ripe = min(max(active.start, draft.ripe(stories)), active.stop)
        if self.room:  # the clean copy also has room for a block that has just finished
            stop = max(stop, start + self.room + config.block)
        clean = torch.arange(stop, device=noisy.device)
        mask = scaffolder_mask(clean, noisy, torch.full_like(noisy, active.start)[None], config)
        slots, mask = torch.cat([clean[start:], noisy]), mask[:, :, start:]
        multiple = 2 * self.room + MAX_SLOTS if self.room else 64
        capacity = self.cache.reserve(start, len(slots), multiple)
        if self.room:
            mask = F.pad(mask, (0, capacity - mask.shape[-1]), value=-math.inf)

        read = slots.clamp(max=draft.y.shape[1] - 1)  # idle slots may lie past the last
        row = rows if isinstance(rows, slice) else rows[:, None]
        clean_at, noisy_at = ((row, part) for part in read.split([stop - start, len(noisy)]))
        inputs = draft.guess[clean_at], draft.y[noisy_at], draft.r(noisy_at), draft.pinned[noisy_at]
        rest = slots, self.hints[row, read], mask, self.words, (cache := self.cache.select(rows))
        context, forecast = run(self.network, self.room > 0, *inputs, *rest)

        for whole, part in zip(self.cache.tensors, cache.tensors, strict=True):
            whole[rows, :, start : active.start] = part[:, :, start : active.start]
        for story in stories:
            self.cached[story] = active.start
        self.forecast[rows, start:ripe] = forecast[:, : ripe - start].float()
        return context[:, : active.stop - active.start], self.forecast[rows, : active.stop]


class SentenceBuffer:
    """Runs the filler on the last word of each open sentence, and caches the earlier words."""

    def __init__(self, network: Filler, scaffold: Tensor, how: Sampler):
        self.network, self.fixed = network, how.compile
        # To be compiled, slots, sentences and cache come in multiples that hold most stories.
        slots, self.sentences, self.places = (272, 32, 1024) if self.fixed else (1, 1, 64)
        self.scaffold = F.pad(scaffold, (0, slots - scaffold.shape[1] % slots))
        self.memory = network.read(self.scaffold, network.fillers)
        self.cache = Cache(network, len(scaffold))
        self.live = torch.arange(len(scaffold), device=scaffold.device)  # the unfinished stories
        self.banned = torch.where(is_among(network.fillers, (PAD, UNK)), -math.inf, 0)

    def start(self, prompts: Tensor) -> Inputs:
        """The prompts' last sentences go on, and one starts from each later end."""
        lengths, is_slot = (prompts != PAD).sum(1), ~torch.isin(prompts, self.network.fillers)
        inputs, mask = filler_inputs(prompts, is_slot, lengths)
        self.seen = F.pad(prompts[:, 1:] != PAD, (0, 1))  # (B, cached) the last word is fed again
        self.unread = (inputs, mask) if prompts.shape[1] > 1 else None

        last = Inputs(*(part.gather(1, lengths[:, None] - 1) for part in inputs))
        cursor = 1 + torch.arange(self.scaffold.shape[1], device=prompts.device)
        is_first, is_end = cursor == last.cursor, is_among(self.scaffold, SENTENCE_ENDS)
        is_later = is_end & (cursor > last.cursor) & (self.scaffold != END)
        word = last.word.where(is_first, self.scaffold.where(is_later, PAD))
        position = last.position.where(is_first, STRIDE * is_end.cumsum(1))
        return Inputs(word, cursor * (word != PAD), position)

    def find_open(self, word: Tensor, passes: int) -> tuple[Tensor, Tensor] | None:
        """An index that takes in every open sentence, and few others. Finished stories leave."""
        if passes % patience(word) == 0:
            counts = (word[self.live] != PAD).sum(1).tolist()
            if not any(counts):
                return None
            if not all(counts) and not self.fixed:
                kept = upload([row for row, count in enumerate(counts) if count], word.device)
                ahead, layers, mask, table = self.memory
                layers = [(k[kept], v[kept]) for k, v in layers]
                self.memory = Memory(ahead[kept], layers, mask[kept], table)
                self.live, self.seen = self.live[kept], self.seen[kept]
                self.cache = self.cache.select(kept)
            open_first = (word[self.live] == PAD).int().argsort(stable=True)
            self.columns = open_first[:, : max(counts) + -max(counts) % self.sentences]
        return self.live[:, None], self.columns

    def __call__(self, inputs: Inputs) -> Tensor:
        cached, count = self.seen.shape[1], inputs.word.shape[1]
        self.seen = torch.cat([self.seen, inputs.word != PAD], 1)
        if self.unread:  # the first pass reads the prompts too
            (prompts, mask), self.unread = self.unread, None
            inputs = Inputs(*(torch.cat(both, 1) for both in zip(prompts, inputs, strict=True)))
            rows = F.pad(mask, (0, count)), self.seen[:, None, None].expand(-1, -1, count, -1)
            self.cache.reserve(0, cached + count, self.places)
            logits = self.network(inputs, self.memory, torch.cat(rows, 2), self.cache)
            return logits[:, cached:] + self.banned
        capacity = self.cache.reserve(cached, count, self.places)
        mask = F.pad(self.seen, (0, self.fixed * (capacity - self.seen.shape[1])))[:, None, None]
        return run(self.network, self.fixed, inputs, self.memory, mask, self.cache) + self.banned


# ------------------------------------------------------------------------------------------------
# C. Words: text <-> words <-> ids (§3.1)

RESERVED = ["<pad>", "<unk>", "<space>", "<begin>", "<end>", "<break>", *".!?”“", "<blank>"]
PAD, UNK, SPACE, BEGIN, END, BREAK, PERIOD, BANG, QUERY, CLOSE_QUOTE, OPEN_QUOTE, BLANK = range(12)
UNPRINTED = {word for word in RESERVED if word[0] == "<"}
END_MARKS = frozenset({PERIOD, BANG, QUERY, CLOSE_QUOTE})
SENTENCE_ENDS = (BEGIN, END, BREAK, *END_MARKS)  # a new sentence follows each
CONTENT_TAGS = ("noun", "verb", "adj", "adv")
MAX_SLOTS, MAX_SENTENCE = 256, 48  # the longest scaffold, and the longest sentence in words

WORD = re.compile(
    r"""([ ]?)(
        (?:Mrs?|Ms|Dr|St)\. | \d+(?:[.,:]\d+)+(?![^\W_]) | \.\.\.   # these end no sentence
      | 's(?![^\W_]) | [^\W_]+(?:(?:-|'(?!s(?![^\W_])))[^\W_]+)*    # 's, don't, ice-cream
      | \S
    )(?=([ ]|$)?)""",
    re.VERBOSE,
)
NO_SPACE_BEFORE = {*".,!?;:)”", "'s", "..."}
NO_SPACE_AFTER = {*"(“", "<begin>"}


def normalise(text: str) -> str:
    """Straighten quote marks, and turn each run of white space into one space."""
    text = unicodedata.normalize("NFC", text)  # é has two spellings
    return " ".join(re.sub("[‘’]", "'", re.sub("[“”]", '"', text)).split())


def usual_space(before: str, word: str) -> bool:
    return before not in NO_SPACE_AFTER and word not in NO_SPACE_BEFORE


def tokenize(text: str) -> list[str]:
    """Cut text into words. <space> marks unusual spacing, as in "$3", so that nothing is lost."""
    words, is_open = ["<begin>"], False
    for space, word, space_after in WORD.findall(normalise(text) + " "):
        if word == '"':  # spacing tells which way it faces, or else the marks before it do
            spaced = bool(space) or len(words) == 1
            is_open = spaced if spaced != bool(space_after) else not is_open
            word = "“" if is_open else "”"
        if bool(space) != usual_space(words[-1], word):
            words.append("<space>")
        words.append(word)
    return words


def spell(words: Sequence[str]) -> list[str]:
    """Each word as it is printed: "".join(spell(tokenize(text))) == normalise(text)."""
    pieces, before, unusual = [], "<begin>", False
    for word in words:
        if word in UNPRINTED:
            pieces.append("")
            unusual = unusual or word == "<space>"
        else:
            would_merge = before[-1].isalnum() and word[0].isalnum()
            space = would_merge or usual_space(before, word) != unusual
            pieces.append(" " * space + ('"' if word in "“”" else word))
            before, unusual = word, False
    return pieces


NAMESAKES = {  # common names, and the words that call for one of them
    "Tim Tom Ben Sam Jack": "he his mr. boy man brother son dad uncle king prince",
    "Lily Sue Mia Lucy Anna": "she her mrs. ms. miss girl woman sister mom aunt queen princess",
}
ANIMALS = "fox", "goat", "mole"  # a story keeps to these once they appear, and seldom to a herd
SINGULAR = re.compile(r"[a-z]+(?<![^su]s)(?<!ous)")  # walrus, but not llamas or mischievous


def namesakes(before: Sequence[str], after: Sequence[str]) -> list[str]:
    """Names of the gender that its neighbours give one: "a boy named Kofi", "Ama lost her hat"."""
    cues = [word for word in before if word not in ("named", "called", ",")][-1:]
    # "Ama was a girl" tells, and "Ama saw a boy" does not.
    cues += [w for w in after if after[0] in ("was", "is") or re.fullmatch("(?i)s?he|his|her", w)]
    for cue, (names, telling) in itertools.product(cues, NAMESAKES.items()):
        if cue.lower() in telling.split():
            return names.split()
    return []


class Vocabulary:
    """Every word has one id and one part-of-speech tag, so sampling needs no tagger."""

    def __init__(self, tags: dict[str, str], keyword_tags: Sequence[str]):
        self.tags, self.words = tags, RESERVED + list(tags)
        self.ids = {word: i for i, word in enumerate(self.words)}
        # Sentences are written side by side, so what they must agree on is in the scaffold too:
        # pronouns, quote marks and sentence ends.
        nameable = {self.ids[w] for w in tags if tags[w] in (*keyword_tags, "name", "pronoun")}
        self.keywords = frozenset(nameable | END_MARKS | {OPEN_QUOTE})  # what a free slot may be
        self.is_keyword = [i in self.keywords or i in SENTENCE_ENDS for i in self.ids.values()]
        self.classes = {  # what a blank may be
            tag: frozenset(self.ids[w] for w in tags if tags[w] == tag and w.isalpha())
            for tag in (*CONTENT_TAGS, "name")
        }
        self.pronouns = [self.ids[w] for w in tags if tags[w] == "pronoun"]
        self.content = frozenset().union(*self.classes.values())
        self.in_slots = [  # roughly how often a word is in a slot, since users put any there
            1 if self.is_keyword[i] else 0.2 if i in self.content else 1e-4
            for i in self.ids.values()
        ]
        self.keyword_blank, self.keywords_or_end = frozenset(nameable), self.keywords | {END}

    def encode(self, words: Sequence[str]) -> list[int]:
        return list(map(self.closest, words))

    def closest(self, word: str) -> int:
        """A word's id, in whichever letter case the model knows it, or without its full stop."""
        if word in self.ids:
            return self.ids[word]
        forms = word.lower(), word.title(), word.removesuffix("."), normalise(word)
        return next((self.ids[form] for form in forms if form in self.tags), UNK)

    def stand_ins(self, words: Sequence[str]) -> dict[str, int]:
        """A known name for each unknown one, so that it comes back, with the right pronoun.
        An animal does the same for a character that has no name.
        """
        unknown = dict.fromkeys(
            word
            for before, word in itertools.pairwise(words)
            if word[0].isupper() and word[-1] != "." and self.tags.get(word) not in ("name", "noun")
            if self.closest(word) == UNK
            or re.fullmatch(r"named|[A-Z]\w+\.", before)  # "named Happy", "Mr. Brown"
            or (re.fullmatch("[a-z]+", before) and word not in self.ids)  # "saw Pebble"
        )

        def is_no_name(word: str) -> bool:
            return word not in unknown and self.tags.get(word) != "name"

        known, chosen = sorted(self.classes["name"] - set(self.encode(words))), {}
        for name in list(unknown)[: len(known)]:
            at = words.index(name)
            after = itertools.takewhile(is_no_name, words[at + 1 : at + 12])
            suited = namesakes(words[:at], list(after))
            chosen[name] = next((i for i in known if self.words[i] in suited), known[0])
            known.remove(chosen[name])
        animals = [self.ids[w] for w in ANIMALS if w in self.ids and w not in words]
        return chosen | dict(zip(dict.fromkeys(self.strangers(words)), animals, strict=False))

    def strangers(self, words: Sequence[str]) -> Iterator[str]:
        """Unknown nouns that are characters: "a tiny mermaid sang", "there was a troll"."""
        words = [word for word in [*words, "<begin>"] if self.tags.get(word) != "adj"]
        runs = zip(words, words[1:], words[2:], words[3:], strict=False)
        for before, article, word, after in runs:
            acts = self.tags.get(after) == "verb" or after in ("was", "were", "is", "had", "who")
            enters = before in ("<begin>", "was", "lived", "met")
            enters = enters and after in ("<begin>", ".", "and", "in")
            is_noun = re.fullmatch("(?i)an?|the|his|her|my", article) and SINGULAR.fullmatch(word)
            if is_noun and (acts or enters) and self.closest(word) == UNK:
                yield word

    def recase(self, word: str, before: Sequence[str]) -> str:
        """A word's capital follows from its place, which the scaffolder could not know."""
        place = " ".join(["<begin>", *(w for w in before[-6:] if w not in UNPRINTED)])
        if re.search(r"(<begin>|[\w ]\.| [!?]| \. ”|(<begin>|[.!?”,:]) “)$", place):
            return word[0].upper() + word[1:]
        is_proper = self.tags.get(word, "name") in ("name", "noun") or re.match(r"I\b", word)
        return word.lower() if re.search(r"([\w,;]|, ”)$", place) and not is_proper else word

    def split(self, text: str) -> tuple[list[str], str]:
        words = tokenize(text.replace("_", " "))
        names, scaffold, pattern = self.stand_ins(words), [], []
        for word in words[1:]:
            i = names.get(word) or self.closest(word)
            scaffold += [normalise(word)] * self.is_keyword[i]
            blank = f"_{self.tags[self.words[i]]}" if i in self.content else "_"
            pattern.append(blank if i in self.content or (i == UNK and word.isalpha()) else word)
        return scaffold, "".join(spell(pattern))


def frequencies(model: SFDiff) -> Tensor:
    """(V,) each word's share of the text, which undoes data.log_prior. BLANK's is the keywords'."""
    shares = upload(model.vocabulary.in_slots, model.device)
    frequency = (model.scaffolder.log_prior - shares.log()).softmax(0)
    frequency[BLANK] = (frequency * upload(model.vocabulary.is_keyword, model.device)).sum()
    return frequency


# ------------------------------------------------------------------------------------------------
# D. Requests (§4). Whatever a user gives becomes a row of places, one for each slot: a word that
# is fixed there, or the set of words that may go there.

BATCH = 32  # stories that are told at once
MAX_GIVEN, MAX_WANTED, MAX_STORIES, MAX_STEPS = 200, 10, 256, 256  # limits on a request
MIN_SLOTS, TYPICAL_SLOTS = 8, 56  # the least that follows what was given, and a usual scaffold
BLANKS = re.compile(r"_+(?:(noun|verb|adj|adv|name)(?![^\W_]))?", re.IGNORECASE)
Place = str | frozenset[int]
Watch = Callable[[str, list[tuple[str, float]]], None] | None


def join(first: str, second: str) -> str:
    """The space between two texts, unless one of them has it or the marks want none."""
    words = tokenize(first)
    is_open = words.count("“") > words.count("”")
    word = "”" if is_open and second[:1] == '"' else [*tokenize(second), ""][1]
    word = tokenize(second)[2] if word == "<space>" else word
    return " " * bool(first[-1:].strip() and second[:1].strip() and usual_space(words[-1], word))


class Request:
    """One story's places, and the way back from the models' output to text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chance: random.Random,
        prompt: str = "",
        keywords: str = "",
        pattern: str = "",
        scaffold: str = "",
        ending: str = "",
        choices: Sequence[Collection[str] | None] | None = None,
    ):
        self.vocabulary, self.prompt, self.ending = vocabulary, prompt, ending
        self.pattern = join(prompt, pattern) + pattern
        self.prompt_words, last = tokenize(prompt), tokenize(ending)[1:]
        first = tokenize(prompt + BLANKS.sub("_", self.pattern))
        wanted, plan = re.findall(r"(?:\d,(?=\d)|[^\s,;<>])+", keywords), read_scaffold(scaffold)
        if sum(word != "<space>" for word in first + last) - 1 > MAX_GIVEN:
            raise ValueError(f"the prompt, pattern and ending may have {MAX_GIVEN} words together")
        if len(wanted) > MAX_WANTED or len(plan) > MAX_SLOTS:
            raise ValueError(f"at most {MAX_WANTED} keywords, or a scaffold of {MAX_SLOTS} slots")
        listed = [piece for word in wanted + plan for piece in (",", word)]
        self.stand_ins = vocabulary.stand_ins([*first, "<begin>", *last, *listed])
        self.stands_for = {i: word for word, i in self.stand_ins.items()}

        # What the networks are shown: the prompt, the start of the pattern, and what is to come.
        start, self.prompt_ids = len(self.prompt_words), list(map(self.id, self.prompt_words))
        is_slot = [self.is_slot(w) or (w == "_" and i >= start) for i, w in enumerate(first)]
        self.shown = [BLANK if s else self.id(w) for w, s in zip(first, is_slot, strict=True)]
        opening, closing = (list(filter(self.is_slot, ws)) for ws in (self.prompt_words, last))
        further = wanted + [word for word in closing if self.id(word) in vocabulary.content]
        self.wanted = list(dict.fromkeys(map(self.id, further)))[:MAX_WANTED]

        # The places: the prompt's keywords, a body, and the ending's keywords.
        if pattern:
            words = list(itertools.compress(first, is_slot))[len(opening) :]
            body = self.limit_blanks(words, pattern, choices)
        elif plan:
            words = without(plan, opening[1:], closing)
            is_unended = self.id([*opening, *words][-1]) not in SENTENCE_ENDS
            body = self.limit_blanks(words + ["."] * bool(ending and is_unended), scaffold, choices)
        else:
            body = self.spread(self.foreshadow(wanted, chance), len(opening) + len(closing), chance)
        self.places: list[Place] = [*opening, *body, *closing]
        self.ending_slot = len(opening) + len(body) if ending else None
        self.is_whole = bool(pattern or plan or ending)  # or else the model chooses the length

    def id(self, word: str) -> int:
        return self.stand_ins.get(word) or self.vocabulary.closest(word)

    def word(self, i: int) -> str:
        return self.stands_for.get(i, self.vocabulary.words[i])

    def is_slot(self, word: str) -> bool:
        return self.vocabulary.is_keyword[self.id(word)]

    def limit_blanks(self, words: list[str], typed: str, choices: Any) -> list[Place]:
        vocabulary, places, classes = self.vocabulary, list[Place](words), BLANKS.findall(typed)
        self.blanks = [i for i, word in enumerate(words) if word == "_"]
        choices = [None] * len(self.blanks) if choices is None else choices
        if len(choices) != len(self.blanks):
            raise ValueError(f"choices needs one entry for each of {len(self.blanks)} blanks")
        for number, (i, tag, choice) in enumerate(zip(self.blanks, classes, choices, strict=True)):
            is_wide = self.pattern or choice is not None
            any_class = vocabulary.content if is_wide else vocabulary.keyword_blank
            allowed = vocabulary.classes[tag.lower()] if tag else any_class
            if choice is not None:
                listed = set(map(str.lower, choice.split() if isinstance(choice, str) else choice))
                allowed = frozenset(w for w in allowed if self.word(w).lower() in listed)
            if not allowed:
                raise ValueError(f"the model knows no word that blank {number + 1} allows")
            places[i] = allowed
        return places

    def foreshadow(self, wanted: list[str], chance: random.Random) -> list[str]:
        """Real stories bring up most of their ending's nouns earlier, so we want some of those."""
        wanted, given = list(wanted), {*self.prompt_ids, *map(self.id, wanted)}
        for i in self.wanted:
            if i not in given and chance.random() < 0.5:
                wanted.insert(chance.randint(0, len(wanted)), self.word(i))
        return wanted

    def spread(self, wanted: list[str], given: int, chance: random.Random) -> list[Place]:
        """Free places, with the wanted words in order at random ones."""
        span = min(max(TYPICAL_SLOTS - given, 2 * MAX_WANTED), MAX_SLOTS - given - 2 * MIN_SLOTS)
        spots = sorted(chance.sample(range(span - len(wanted)), len(wanted)))
        body: list[Place] = [self.vocabulary.keywords] * span
        for i, (spot, word) in enumerate(zip(spots, wanted, strict=True)):
            body[spot + i] = word  # never side by side
        if self.ending:
            return [*body, END_MARKS]
        last = spots[-1] + len(wanted) if wanted else 0  # the story may end soon after it
        return body[:last] + [self.vocabulary.keywords] * MIN_SLOTS

    def row(self) -> list[Place]:
        """The places, and what the scaffolder finds after them."""
        if self.is_whole:
            return [*self.places, self.vocabulary.keywords if self.pattern else "<end>"]
        free = [self.vocabulary.keywords_or_end] * (MAX_SLOTS - len(self.places) - 2)
        return [*self.places, *free, END_MARKS | {END}, "<end>"]

    def spell_scaffold(self, scaffold: Sequence[int]) -> list[str]:
        """Ids as words, with typed words and unknown names as the user spelled them."""
        words = list(map(self.word, scaffold))
        for slot, place in enumerate(self.places[: len(words)]):
            words[slot] = place if isinstance(place, str) else words[slot]
        return words

    def pieces(self, keywords: list[str], pattern: list[int]) -> list[tuple[str, bool]]:
        """What was typed, unchanged, with what the model added: (piece, is it a keyword?)."""
        start = sum(map(self.is_slot, self.prompt_words))
        if self.pattern:
            first, *rest = BLANKS.split(self.pattern)[::2]
            pieces = [(self.prompt + first, False)]
            for slot, after in zip(self.blanks, rest, strict=True):
                before = tokenize("".join(text for text, _ in pieces[-6:]))
                pieces.append((self.vocabulary.recase(keywords[start + slot], before), True))
                pieces.append((after, False))
        else:
            coming = keywords[start : self.ending_slot]
            pieces = [(self.prompt, False), *self.merge(coming, pattern)]
        if self.ending:
            pieces.append((join("".join(t for t, _ in pieces), self.ending) + self.ending, False))
        return pieces

    def merge(self, keywords: list[str], pattern: list[int]) -> Iterator[tuple[str, bool]]:
        """The pieces after the prompt. Each blank takes the next keyword, until none is left."""
        words, coming = list(self.prompt_words), keywords[::-1]
        for i in itertools.takewhile(lambda _: coming, pattern):
            word = coming.pop() if i == BLANK else self.vocabulary.words[i]
            is_typed = word in self.stand_ins or (i == BLANK and self.id(word) in self.wanted)
            keeps_capital = is_typed and not word.islower()
            words.append(word if keeps_capital else self.vocabulary.recase(word, words))
        wants_space = bool(self.prompt[-1:].strip())
        texts = ["" if is_stray(words, at) else text for at, text in enumerate(spell(words))]
        for text, i in zip(texts[len(self.prompt_words) :], pattern, strict=False):
            yield text if wants_space else text.lstrip(), i == BLANK
            wants_space = wants_space or bool(text)


def is_stray(words: list[str], at: int) -> bool:
    """A plan leaves room for words after a quote. If none come, two marks meet: "Hi!". "Hi,"."""
    before, after = "".join(words[at - 2 : at + 1]), "".join(words[at : at + 3])
    return bool(re.fullmatch("[.!?]”[.!?]", before) or re.fullmatch(",”[.!?]", after))


def read_scaffold(scaffold: str) -> list[str]:
    """One slot for each word between spaces, and for each mark that touches a word."""
    slots, quotes = [], itertools.cycle("“”")
    for chunk in BLANKS.sub("_", scaffold).split():
        parts = [word for word in tokenize(chunk) if word not in UNPRINTED]
        if sum(word not in RESERVED for word in parts) > 1 and chunk not in UNPRINTED:
            parts = [chunk]  # as "dog's" comes from --keywords
        slots += [next(quotes) if word in "“”" else word for word in parts]
    return slots


def without(plan: list[str], opening: list[str], closing: list[str]) -> list[str]:
    """A story's scaffold holds its prompt's keywords and its ending's, which need no repeating."""
    if normalise(" ".join(plan[: len(opening)])) == normalise(" ".join(opening)):
        plan = plan[len(opening) :]
    if closing and normalise(" ".join(plan[-len(closing) :])) == normalise(" ".join(closing)):
        plan = plan[: -len(closing)]
    return plan


def gaps_of(pattern: Sequence[int], slots: int) -> list[list[int]]:
    """(K, GAP), from the given start of a pattern. The slot after it sees how it ends."""
    padded = [PAD] * GAP + [*pattern, PAD]
    gaps = [padded[i : i + GAP] for i, word in enumerate(pattern) if word == BLANK]
    return (gaps + [padded[-GAP:]] + [[PAD] * GAP] * slots)[:slots]


class Limits(NamedTuple):
    words: Tensor  # (V,) the ids that some slot may be
    bans: Tensor  # (kinds, V) 0 for a word that is allowed, or else -inf
    kind: Tensor  # (B, K) each slot's row of `bans`
    is_pronoun: Tensor  # (V,)


def lay_out(requests: list[Request], block: int, device: torch.device) -> tuple[Template, Limits]:
    rows, vocabulary = [request.row() for request in requests], requests[0].vocabulary
    slots = math.ceil(max(map(len, rows)) / block) * block
    rows = [row + row[-1:] * (slots - len(row)) for row in rows]
    pinned = [
        [request.id(place) if isinstance(place, str) else PAD for place in row]
        for request, row in zip(requests, rows, strict=True)
    ]
    gaps = torch.tensor([gaps_of(request.shown, slots) for request in requests])
    wanted = pad([request.wanted for request in requests], MAX_WANTED)

    kinds = {vocabulary.keywords: 0}  # a pinned slot's kind does not matter
    kind = [[0 if isinstance(p, str) else kinds.setdefault(p, len(kinds)) for p in r] for r in rows]
    bans = torch.full((len(kinds), len(vocabulary.words)), -math.inf)
    for allowed, i in kinds.items():
        bans[i, torch.tensor(list(allowed))] = 0
    words = (bans == 0).any(0).nonzero()[:, 0]
    is_pronoun = is_among(words, vocabulary.pronouns)
    template, limits = (pad(pinned), gaps, wanted), (words, bans[:, words], pad(kind), is_pronoun)
    return Template(*(t.to(device) for t in template)), Limits(*(t.to(device) for t in limits))


def check(name: str, value: Any, kind: Any, low: float, high: float) -> Any:
    if not isinstance(value, kind) or not low <= value <= high:
        what = "a whole number" if kind is Integral else "a number"
        raise ValueError(f"{name} must be {what} from {low} to {high}, not {value!r}")
    return int(value) if kind is Integral else float(value)


def read_texts(given: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments of `Request`."""
    texts = {}
    for name in given.keys() - {"choices"}:
        text = given[name]
        if name in ("keywords", "scaffold") and isinstance(text, Iterable):
            words = [text] if isinstance(text, str) else list(text)
            text = " ".join(words).strip() if all(isinstance(w, str) for w in words) else words
        if not isinstance(text, str):
            raise ValueError(f"{name} must be text, not {type(text).__name__}")
        texts[name] = text
    fixing = [name for name in ("pattern", "scaffold", "keywords") if texts.get(name)]
    if len(fixing) > 1:
        raise ValueError(f"a {fixing[0]} fixes every place: write the {fixing[1]} into it instead")
    blanked = BLANKS.sub("_", texts.get("pattern") or texts.get("scaffold", ""))
    if re.search(r"[^\W_]_|_[^\W_]", blanked):
        raise ValueError("a blank is a whole word: _, _noun, _verb, _adj, _adv or _name")
    if "choices" in given and "_" not in blanked:
        raise ValueError("choices limit the blanks of a pattern or a scaffold, and there are none")
    return given | texts


def read_options(
    vocabulary: Vocabulary, prompt: str, options: dict[str, Any]
) -> list[tuple[list[Request], Sampler]]:
    """Check `generate`'s arguments, and return the batches to tell. None means the default."""
    given = {name: value for name, value in options.items() if value is not None}
    names = given.keys() & {"keywords", "pattern", "scaffold", "ending", "choices"}
    texts = read_texts({"prompt": prompt} | {name: given.pop(name) for name in names})
    n = check("n", given.pop("n", 1), Integral, 1, MAX_STORIES)
    seed = given.pop("seed", random.SystemRandom().getrandbits(64))
    chance = random.Random(check("seed", seed, Integral, -math.inf, math.inf) % 2**64)

    usual = Sampler(guidance=0, noise=1) if given.get("plain") else Sampler()
    lag = check("lag", given.get("lag", usual.lag), Integral, 0, MAX_STEPS)
    how = asdict(replace(usual, **{"steps": max(usual.steps, lag)} | given))
    for name, low, high in [("steps", 1, MAX_STEPS), ("lag", 0, how["steps"]), ("buffer", 1, 256)]:
        how[name] = check(name, how[name], Integral, low, high)
    for name in ("guidance", "noise", "temperature"):
        how[name] = check(name, how[name], Real, 0, 100)
    requests = [Request(vocabulary, chance, **texts) for _ in range(n)]
    batches = [requests[start : start + BATCH] for start in range(0, n, BATCH)]
    return [(batch, replace(Sampler(**how), seed=chance.getrandbits(63))) for batch in batches]


@dataclass(frozen=True)
class Story:
    text: str
    scaffold: list[str]
    passes: int  # network calls, one after another, of both stages
    ms: float  # its share of the time that its batch took
    pieces: list[tuple[str, bool]] = field(repr=False)  # the text as (piece, is it a keyword?)


class Slots(list[tuple[str, float]]):
    """What `watch` is shown of the scaffold. `r` has each slot's signal level, for the trace."""

    r: list[float]


class Progress:
    """Counts a batch's passes and time, shows its first story to `watch`, and has the result."""

    def __init__(self, requests: list[Request], watch: Watch):
        self.requests, self.watch, self.started = requests, watch, time.perf_counter()
        self.passes = -1  # the first draft comes before any pass
        self.patterns = torch.zeros(len(requests), 0)

    def planned(self, draft: Draft) -> None:
        self.passes += 1
        if self.watch and self.passes:
            shown = 0, slice(int(draft.steps[0].nonzero().max()) + 1)
            guess = [END if i == PAD else i for i in draft.guess[shown].tolist()]
            sure = draft.scores[shown][:, 0].exp().tolist()
            slots = Slots(zip(self.requests[0].spell_scaffold(guess), sure, strict=True))
            slots.r = draft.r(shown).tolist()
            with autocast(draft.y.device, enabled=False):  # the user's code runs as it is written
                self.watch("scaffolder", slots)

    def filled(self, scaffold: list[int], inputs: Inputs, pattern: Tensor) -> None:
        self.passes, self.patterns = self.passes + 1, pattern.flatten(1)
        if self.watch:
            keywords, parts = self.requests[0].spell_scaffold(scaffold), []
            for slot in inputs.cursor[0].nonzero()[:, 0].tolist():
                coming, said = iter(keywords[slot + 1 :]), pattern[0, slot].tolist()
                words = [next(coming) if i == BLANK else self.requests[0].word(i) for i in said]
                parts.append(("".join(spell(words)), float(inputs.word[0, slot] == PAD)))
            with autocast(pattern.device, enabled=False):
                self.watch("filler", parts)

    def stories(self, scaffolds: list[list[int]]) -> list[Story]:
        rows = zip(self.requests, scaffolds, self.patterns.tolist(), strict=True)
        ms, stories = 1000 * (time.perf_counter() - self.started) / len(scaffolds), []
        for request, scaffold, pattern in rows:
            words = request.spell_scaffold(scaffold)
            pieces = request.pieces(words, [i for i in pattern if i != PAD])
            words = words[: len(request.places)] if request.is_whole else words
            shown = [re.sub("^[“”]$", '"', word) for word in words if word not in UNPRINTED]
            stories.append(Story("".join(p for p, _ in pieces), shown, self.passes, ms, pieces))
        return stories


# ------------------------------------------------------------------------------------------------
# E. Checkpoints

FORMAT = 2
BUNDLED = Path(__file__).parent / "checkpoints" / "tinystories.pt"


def checkpoint(model: SFDiff) -> dict[str, Any]:
    """Everything that `load` needs, with the weights in half precision."""
    weights = {name: value.half().cpu() for name, value in model.state_dict().items()}
    config, tags = asdict(model.config), model.vocabulary.tags
    return {"format": FORMAT, "config": config, "tags": tags, "weights": weights}


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path}: no such checkpoint")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        is_newer = dict(saved)["format"] > FORMAT
        if zipfile.is_zipfile(path) and zipfile.ZipFile(path).testzip():  # torch skips checksums
            raise ValueError("wrong checksum")
    except Exception as error:  # torch raises many kinds, with pages of advice
        raise ValueError(f"{path}: damaged, unreadable or not an SF-Diff checkpoint") from error
    if is_newer:
        raise ValueError(f"{path}: format {saved['format']} needs a newer SF-Diff")
    return saved


def upgrade(saved: dict[str, Any]) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The tags and weights. Format 1 numbered its keywords last, and had no `ahead_in`."""
    tags, weights, config = saved["tags"], saved["weights"], Config(**saved["config"])
    if saved["format"] == 1:
        slot_tags = (*config.keyword_tags, "name", "pronoun")
        tags = dict(sorted(tags.items(), key=lambda item: item[1] in slot_tags))
        unused = torch.zeros(config.width, 2 * config.width)
        weights = weights | {"scaffolder.ahead_in.weight": unused}
    return tags, weights


def first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:200]


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.ones(1, device=device).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise ValueError(f"cannot use device {name}: {first_line(error)}") from error
    return device


def load(path: str | os.PathLike[str] | None = None, device: str = "cpu") -> SFDiff:
    """Open a checkpoint file or a training run's folder. The default is the bundled model."""
    is_bundled = path is None or (path == "bundled" and not os.path.exists(path))
    path = BUNDLED if is_bundled or path is None else Path(path)
    path = path / "model.pt" if path.is_dir() else path
    saved = read_checkpoint(path)
    try:
        tags, weights = upgrade(saved)
        model = SFDiff(Config(**saved["config"]), tags)
        model.load_state_dict(weights)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path}: damaged or not an SF-Diff checkpoint") from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ValueError(f"{path}: damaged: some weights are not finite")
    return model.to(choose_device(device)).eval()
