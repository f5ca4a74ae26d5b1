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
Sections and equations are those of Hilal Limo's "Scaffold-and-Fill Diffusion" (2025).

Shapes: B stories, K slots (C clean, N noisy), T words, V vocabulary, D network width, H heads,
E width of a diffused vector.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["SFDiff", "Story", "load"]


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


STEPS, LAG, TEMPERATURE = 8, 1, 0.6  # the sampler's defaults
MAX_SLOTS, MAX_SENTENCE = 256, 48  # the longest scaffold, and the longest sentence in words

# ------------------------------------------------------------------------------------------------
# Words: text <-> words <-> ids <-> scaffold and pattern (§3.1)

RESERVED = ["<pad>", "<unk>", "<space>", "<begin>", "<end>", "<break>", *".!?”“", "<blank>"]
PAD, UNK, SPACE, BEGIN, END, BREAK, PERIOD, _, _, CLOSE_QUOTE, OPEN_QUOTE, BLANK = range(12)
SENTENCE_ENDS = range(BEGIN, CLOSE_QUOTE + 1)  # <begin> to ”: a new sentence follows each
CONTENT_TAGS = ("noun", "verb", "adj", "adv")

WORD = re.compile(r"( ?)('s\b|\w+(?:(?:-|'(?!s\b))\w+)*|\S)")
NO_SPACE_BEFORE = {*".,!?;:)”", "'s"}
NO_SPACE_AFTER = {*"(“", "<begin>"}


def normalise(text: str) -> str:
    """Straighten quote marks, and turn each run of white space into one space."""
    text = unicodedata.normalize("NFC", text)  # é has two spellings
    return " ".join(re.sub("[‘’]", "'", re.sub("[“”]", '"', text)).split())


def usual_space(before: str, word: str) -> bool:
    return before not in NO_SPACE_AFTER and word not in NO_SPACE_BEFORE


def tokenize(text: str) -> list[str]:
    """Cut text into words. <space> marks unusual spacing, as in "3.5", so that nothing is lost."""
    words = ["<begin>"]
    for space, word in WORD.findall(normalise(text)):
        if word == '"':
            word = "“" if space or len(words) == 1 else "”"
        if bool(space) != usual_space(words[-1], word):
            words.append("<space>")
        words.append(word)
    return words


def spell(words: Sequence[str]) -> list[str]:
    """Each word as it is printed: "".join(spell(tokenize(text))) == normalise(text)."""
    pieces, before, unusual = [], "<begin>", False
    for word in words:
        if word in RESERVED[:PERIOD]:
            pieces.append("")
            unusual = unusual or word == "<space>"
        else:
            pieces.append(" " * (usual_space(before, word) != unusual) + normalise(word))
            before, unusual = word, False
    return pieces


class Vocabulary:
    """Every word has one id and one part-of-speech tag, so sampling needs no tagger."""

    def __init__(self, tags: dict[str, str], keyword_tags: Sequence[str]):
        self.tags = tags  # word -> tag, commonest word first
        # Sentences are written side by side, so what they must agree on is in the scaffold too:
        # pronouns, quote marks and sentence ends.
        slot_tags = {*keyword_tags, "name", "pronoun"}
        fillers = [word for word in tags if tags[word] not in slot_tags]
        keywords = [word for word in tags if tags[word] in slot_tags]
        self.words = RESERVED + fillers + keywords
        self.ids = {word: i for i, word in enumerate(self.words)}
        self.first_keyword = len(RESERVED) + len(fillers)
        content = (*CONTENT_TAGS, "name")
        self.is_content = [tags.get(word) in content and word.isalpha() for word in self.words]
        self.is_keyword = [
            BEGIN <= i <= OPEN_QUOTE or i >= self.first_keyword for i in range(len(self.words))
        ]

    def encode(self, words: Sequence[str]) -> list[int]:
        return [self.ids.get(word, UNK) for word in words]

    def closest(self, word: str) -> int:
        """A user's word as an id, in whichever letter case the model knows it."""
        known = [self.ids[form] for form in (word, word.lower(), word.title()) if form in self.ids]
        return known[0] if known else UNK

    def stand_ins(self, words: Sequence[str]) -> dict[str, int]:
        """A known name for each unknown one, which lets it come back in the story."""
        taken = set(map(self.closest, words))
        known = (self.ids[word] for word, tag in self.tags.items() if tag == "name")
        unknown = dict.fromkeys(
            word
            for before, word in itertools.pairwise(words)
            if word[0].isupper() and word not in self.ids
            if self.closest(word) == UNK or re.fullmatch("[a-z]+", before)  # "named Pebble"
        )
        return dict(zip(unknown, (i for i in known if i not in taken), strict=False))


def split(ids: Sequence[int], is_slot: Sequence[bool]) -> tuple[list[int], list[int]]:
    """A story as (scaffold, pattern)."""
    pattern = [BLANK if slot else i for i, slot in zip(ids, is_slot, strict=True)]
    return list(itertools.compress(ids, is_slot)), pattern


def merge(scaffold: Sequence[str], pattern: Sequence[str]) -> list[str]:
    """The inverse of `split`, on words: each blank takes the next keyword."""
    keywords = iter(scaffold)
    return [next(keywords) if word == "<blank>" else word for word in pattern]


def pad(rows: Sequence[Sequence[int]], length: int = 0) -> Tensor:
    """Lists of ids as one (B, length) tensor, which is widened to fit the longest."""
    length = max(length, *map(len, rows))
    return torch.tensor([[*row] + [PAD] * (length - len(row)) for row in rows], dtype=torch.long)


# ------------------------------------------------------------------------------------------------
# Layers: a GPT's, with rotary positions. If you know nanoGPT, skip to the scaffolder.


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
    speeds = torch.logspace(0, 1 / half - 1, half, base=2000, device=positions.device)
    angles = positions[:, None, :, None] * torch.cat([-speeds, speeds])
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([second, first], -1) * sin).to(x.dtype)


class Cache:
    """One layer's keys and values from earlier passes. Lower `length` to forget the latest."""

    def __init__(self) -> None:
        self.length = 0
        self.buffer = torch.empty(0, 0, 0, 0, 0)  # (2, B, H, capacity, D/H)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + k.shape[2]
        if self.length > self.buffer.shape[3]:
            old = self.buffer
            self.buffer = k.new_empty(2, *k.shape[:2], 2 * self.length + 64, k.shape[3])
            if start:
                self.buffer[:, :, :, :start] = old[:, :, :, :start]
        keys, values = self.buffer[:, :, :, : self.length]
        keys[:, :, start:], values[:, :, start:] = k, v
        return keys, values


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
        self, x: Tensor, rotation: tuple[Tensor, Tensor], k: Tensor, v: Tensor, mask: Tensor | None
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

    def forward(
        self, x: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None, cache: Cache | None
    ) -> Tensor:
        h = norm(x)
        k, v = self.attention.keys_and_values(h, rotation)
        if cache is not None:
            k, v = cache.extend(k, v)
        x = x + self.attention(h, rotation, k, v, mask)
        return x + self.down(F.relu(self.up(norm(x))).square())


class Head(nn.Module):
    """(..., D) -> (..., D). A word's logit is its product with the row that embeds the word."""

    def __init__(self, config: Config):
        super().__init__()
        self.out = zero_linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(norm(x)) / math.sqrt(x.shape[-1])


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over targets that are not PAD, and 0 if there are none."""
    total = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=PAD, reduction="sum"
    )
    return total / (targets != PAD).sum().clamp(min=1)


# ------------------------------------------------------------------------------------------------
# The scaffolder (§3.2): Gaussian diffusion over keyword embeddings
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
GUIDANCE = 1.0  # when sampling, the weight that a second opinion rises to: see `denoise`
NOISE = 1.2  # when sampling, the size that ε falls from. Less gives likelier, less varied keywords
PENALTY = 2.0  # on what those two would overuse: END, a user's keywords, the slot before's word
GAP = 4  # a slot is shown this many words of the pattern before it


def add_noise(u: Tensor, r: Tensor, epsilon: Tensor) -> Tensor:
    """From a clean vector to a noisy one, which the literature calls the forward process."""
    return r[..., None] ** 2 * u + r[..., None] * epsilon  # (B, K, E)


class Noise(NamedTuple):
    r: Tensor  # (B, K)
    epsilon: Tensor  # (B, K, E)
    group_start: Tensor  # (B, K) the first slot of the slot's group


def draw_noise(stories: int, slots: int, config: Config, rng: torch.Generator) -> Noise:
    """Noise for training, which has to look like what sampling will meet.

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

    A group needs the slots before it clean, and its own noisy. With both copies side by side, one
    pass trains every group. For blocks a, b, c of two slots, in groups (a) (b c), row sees column:

                 clean        noisy
                 a a b b c c  a a b b c c
        clean a  x . . . . .  . . . . . .    The clean copy is causal, like a GPT. It never
              a  x x . . . .  . . . . . .    sees noise, so its keys and values can be cached.
              b  x x x . . .  . . . . . .
              :
        noisy a  . . . . . .  x x . . . .    A noisy slot sees the clean copy before its group,
              a  . . . . . .  x x . . . .    and the noisy blocks of its group up to its own.
              b  x x . . . .  . . x x . .    It never sees its own answer.
              b  x x . . . .  . . x x . .
              c  x x . . . .  . . x x x x
              c  x x . . . .  . . x x x x
    """
    stories, start = len(group_start), group_start[:, :, None]
    clean_rows = F.pad(clean <= clean[:, None], (0, len(noisy))).expand(stories, -1, -1)
    not_later = noisy // config.block <= noisy[:, None] // config.block
    noisy_rows = torch.cat([clean < start, (noisy >= start) & not_later], 2)
    visible = torch.cat([clean_rows, noisy_rows], 1)  # (B, C + N, C + N)

    # A bias that speeds up learning: three heads in four favour the previous or nearby slots.
    slots = torch.cat([clean, noisy])
    d = (slots[:, None] - slots).float()
    penalty = torch.stack([(d - 1).abs(), 0.3 * d.abs(), 0.05 * d.abs(), 0 * d])
    penalty = penalty.repeat(config.heads // 4, 1, 1)
    return torch.where(visible[:, None], -penalty, -math.inf)  # (B, H, C + N, C + N)


class Template(NamedTuple):
    """What a user gave, as the scaffolder reads it. PAD means "not given" throughout."""

    pinned: Tensor  # (B, K) keywords that are fixed in their slots
    gaps: Tensor  # (B, K, GAP) the pattern just before each slot
    wanted: Tensor  # (B, MAX_WANTED) keywords pinned further on, which early blocks cannot see


def gaps_of(pattern: Sequence[int], slots: int) -> Tensor:
    """(K, GAP), from the given start of a pattern. The slot after it sees how it ends."""
    padded = [PAD] * GAP + [*pattern, PAD]
    gaps = [padded[i : i + GAP] for i, word in enumerate(pattern) if word == BLANK]
    gaps += [padded[-GAP:]] + [[PAD] * GAP] * slots
    return torch.tensor(gaps[:slots])


class Candidates(NamedTuple):
    """The words that slots choose among. Sampling leaves out the fillers, which halves V."""

    log_prior: Tensor  # (V,)
    u: Tensor  # (V, E) unit vectors
    table: Tensor  # (V, D)

    def evidence(self, y: Tensor) -> Tensor:
        return self.log_prior + y @ self.u.T  # (B, N, V)


class Scaffolder(nn.Module):
    log_prior: Tensor

    def __init__(self, config: Config, vocabulary: Vocabulary):
        super().__init__()
        self.config, size = config, len(vocabulary.words)
        self.register_buffer("log_prior", torch.zeros(size))  # log p(word): see data.log_prior
        # The "eps" loss would pull all embeddings to one point, so under it they stay as drawn.
        self.directions = nn.Parameter(
            torch.randn(size, config.diffusion_width) * 0.2, requires_grad=config.loss == "ce"
        )
        self.word_table = nn.Embedding(size, config.width)
        self.gap_table = nn.Embedding(size, config.width // GAP, padding_idx=PAD)
        self.noise_in = nn.Linear(config.diffusion_width + 16, config.width)
        self.wanted_in = zero_linear(config.width, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.scaffolder_layers))
        self.head, self.next_head = Head(config), Head(config)

    def candidates(self, words: Tensor | slice = slice(None)) -> Candidates:
        u = F.normalize(self.directions[words], dim=1)
        return Candidates(self.log_prior[words], u, self.word_table.weight[words])

    def forward(
        self,
        scaffold: Tensor,  # (B, C) the clean copy, from slot 0 on
        y: Tensor,  # (B, N, E) the noisy copy
        r: Tensor,  # (B, N)
        noisy_slots: Tensor,  # (N,) the slot numbers of the noisy copy
        group_start: Tensor,  # (B, N)
        template: Template,
        candidates: Candidates,
        caches: Sequence[Cache] = (),  # clean slots that these already hold are not computed again
    ) -> tuple[Tensor, Tensor]:
        """The context of each noisy slot, and each clean slot's forecast of the slot after it."""
        cached, count = caches[0].length if caches else 0, len(noisy_slots)
        clean_slots = torch.arange(scaffold.shape[1], device=y.device)
        slots = torch.cat([clean_slots[cached:], noisy_slots])

        # A noisy slot enters as the average of the words it may be, judging by y alone,
        # plus y itself (scaled to a steady size) and r (as cosines, like a position).
        x = candidates.evidence(y).softmax(-1) @ candidates.table  # (B, N, D)
        level = torch.cos(r[..., None] * torch.linspace(0.2, 4, 16, device=y.device))
        x = x + self.noise_in(torch.cat([y / (1 + r[..., None] ** 2), level], -1))
        pinned = template.pinned[:, noisy_slots]
        x = torch.where(pinned[..., None] == PAD, x, self.word_table(pinned))

        x = torch.cat([self.word_table(scaffold[:, cached:]), x], 1)  # (B, C - cached + N, D)
        x = x + self.gap_table(template.gaps[:, slots]).flatten(2)
        wanted = self.word_table(template.wanted) * (template.wanted != PAD)[..., None]
        x = x + self.wanted_in(wanted.sum(1, keepdim=True))

        mask = scaffolder_mask(clean_slots, noisy_slots, group_start, self.config)[:, :, cached:]
        rotation = rotary(slots[None], self.config)
        for layer, cache in itertools.zip_longest(self.layers, caches):
            x = layer(x, rotation, mask, cache)
        return self.head(x[:, -count:]), self.next_head(x[:, :-count])  # (B, N, D), (B, C, D)

    def losses(self, scaffold: Tensor, template: Template, noise: Noise) -> tuple[Tensor, Tensor]:
        """The denoising loss, and a GPT's loss on the clean copy."""
        words = self.candidates()
        u = F.embedding(scaffold, words.u)  # (B, K, E)
        y = add_noise(u, noise.r, noise.epsilon)
        slots = torch.arange(scaffold.shape[1], device=y.device)
        context, forecast = self(scaffold, y, noise.r, slots, noise.group_start, template, words)
        logits = context @ words.table.T + words.evidence(y)  # (B, K, V)
        targets = scaffold.masked_fill(template.pinned != PAD, PAD)
        if self.config.loss == "ce":
            denoising = cross_entropy(logits, targets)
        else:
            # Eq. 1 is the squared error of a guess at ε. A guess û at u implies the guess
            # (y - r²·û)/r at ε, which is off by r·(u - û).
            error = noise.r**2 * (logits.softmax(-1) @ words.u - u).square().sum(-1)
            denoising = (error * (targets != PAD)).sum() / (targets != PAD).sum().clamp(min=1)
        following = forecast[:, :-1] @ words.table.T + words.log_prior
        return denoising, cross_entropy(following, scaffold[:, 1:])

    @torch.inference_mode()
    def denoise(
        self,
        request: Request,
        stories: int,
        steps: int,
        lag: int,
        rng: torch.Generator,
        use_cache: bool = True,
        until_end: bool = True,  # otherwise fill every slot, and never wait for a GPU's answer
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the best guess at the scaffold, (B, K), and its confidence after every pass.

        Every block takes `steps` steps, and starts `lag` passes after the block before it. More
        lag gives a block clearer predecessors, and costs passes. Time runs to the right:

                     lag 0: all at once    lag 2: MultiBD      lag 4 = steps: SingleBD
            block a  1234                  1234====            1234========
            block b  1234                  ..1234==            ....1234====    = is done, cached
            block c  1234                  ....1234            ........1234    . is not begun

        SingleBD is block diffusion, one block at a time. MultiBD (arXiv 2606.29215) overlaps them.
        """
        device, block, slots = rng.device, self.config.block, len(request.banned)
        template = Template(*(part.expand(stories, *part.shape[1:]) for part in request.template))
        words, banned = self.candidates(request.allowed), request.banned[:, request.allowed]
        overused = (request.allowed == END) | (request.allowed == request.template.wanted.T).any(0)
        scaffold, free = template.pinned.clone(), template.pinned == PAD
        confidence = 1 - free.float()
        # r before each step. Little is decided between 0 and 1, so one step crosses that range.
        levels = F.pad(torch.linspace(1, MAX_SIGNAL, steps, device=device), (1, 0))
        y = torch.zeros(stories, slots, self.config.diffusion_width, device=device)  # r = 0
        caches = [Cache() for _ in self.layers] if use_cache else []
        needed, given = slots // block, request.first_free // block  # the prompt fills `given`
        taken = [steps] * given + [0] * (needed - given)  # the steps that each block has taken

        while (done := taken.count(steps)) < needed:
            begun = min(1 + sum(n >= lag for n in taken), needed)
            first, last = done * block, begun * block
            active, noisy = slice(first, last), torch.arange(first, last, device=device)
            step = torch.cat([noisy.new_full((block,), n) for n in taken[done:begun]])  # (N,)
            r = levels[step].expand(stories, -1)  # (B, N)
            group = torch.full_like(r, first)  # the active blocks are one group
            guess = scaffold[:, :last]  # from the last pass; PAD in a block that is just begun
            context, forecast = self(guess, y[:, active], r, noisy, group, template, words, caches)
            for cache in caches:  # keep what is final, but for one slot whose forecast is needed
                cache.length = max(first - 1, 0)

            # Guidance. The clean copy has read our guesses as a GPT would, and it knows better than
            # the denoiser what follows what. So each slot also heeds the slot before it, and more
            # as the guesses become clear.
            clarity = r[..., None] / MAX_SIGNAL  # (B, N, 1) from 0 towards 1
            forecast = forecast * (guess != PAD)[:, -forecast.shape[1] :, None]
            advice = F.pad(forecast, (0, 0, 1, 0))[:, -len(noisy) - 1 : -1]  # (B, N, D)
            context = (context + GUIDANCE * clarity * advice) @ words.table.T  # (B, N, V)
            repeats = F.pad(guess, (1, 0))[:, active, None] == request.allowed
            context = context - PENALTY * (overused | repeats)
            context = context.masked_fill(banned[active], -math.inf)
            posterior = (context + words.evidence(y[:, active])).softmax(-1)

            # Take `gain` more looks at u, with the mean guess û standing in for it: the step of a
            # DDPM. The looks' noise is the only randomness. It tips a slot towards one word, and
            # taking the mean leaves the slot free to change until its neighbours are clear too.
            # Early noise varies the story and late noise only spoils it, so it fades.
            gain = (levels[step + 1] ** 2 - r**2)[..., None]
            epsilon = torch.randn(y[:, active].shape, generator=rng, device=device)
            epsilon = NOISE * (1 - clarity) * epsilon
            y[:, active] += gain * (posterior @ words.u) + gain.sqrt() * epsilon
            taken[done:begun] = [n + 1 for n in taken[done:begun]]

            # After a block's last step, this guess is final.
            probability, best = (context + words.evidence(y[:, active])).softmax(-1).max(-1)
            scaffold[:, active] = request.allowed[best].where(free[:, active], guess[:, active])
            confidence[:, active] = probability.where(free[:, active], 1.0)
            yield scaffold[:, :last], confidence[:, :last]

            # Blocks behind an END wait, and go on only if that guess changes.
            if until_end and lag:
                before_end = ((scaffold == END).cumsum(1) == 0).sum(1)  # (B,) slots
                needed = min(int(before_end.max()) // block + 1, len(taken))


# ------------------------------------------------------------------------------------------------
# The filler (§3.3): writes the pattern, for all sentences at once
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
    turn: Tensor  # when it is fed, for the mask: the number of the pass, negative in the prompt


def ends_sentence(words: Tensor) -> Tensor:
    return (words >= SENTENCE_ENDS.start) & (words < SENTENCE_ENDS.stop)


def filler_inputs(words: Tensor, is_slot: Tensor, prompt_length: Tensor) -> Inputs:
    """Lay out known text, (B, T), in the order in which the filler would have written it.

    turn   -2       -1    0      1      2     3        A word sees every word whose turn is
           <begin>  One   day    ,      Lily  ran      not later than its own. The prompt here
                          .      She    saw   a        is "One day". Each later sentence starts
                          .      It     was            from the mark that ends the one before.
    """
    index = torch.arange(words.shape[1], device=words.device)
    is_end = ends_sentence(words)
    sentence = is_end.cumsum(1)
    column = index - (index * is_end).cummax(1).values
    last_given = prompt_length[:, None] - 1
    turn = torch.where(sentence <= sentence.gather(1, last_given), index - last_given, column)
    return Inputs(words, is_slot.cumsum(1), sentence * STRIDE + column, turn)


def filler_mask(inputs: Inputs) -> Tensor:
    not_later = inputs.turn[:, None, :] <= inputs.turn[:, :, None]
    return (not_later & (inputs.word != PAD)[:, None, :])[:, None]  # (B, 1, T, T)


@dataclass
class Sentence:
    """A sentence while it is being written: its next input, and its pattern so far."""

    word: int
    cursor: int
    position: int
    pattern: list[int] = field(default_factory=list)

    def is_open(self) -> bool:
        return not self.pattern or self.word not in SENTENCE_ENDS

    def append(self, choice: int, scaffold: Sequence[int]) -> None:
        if len(self.pattern) >= MAX_SENTENCE or scaffold[self.cursor] == END:
            choice = BLANK
        self.pattern.append(choice)
        self.word = scaffold[self.cursor] if choice == BLANK else choice
        self.cursor += choice == BLANK
        self.position += 1

    def show(self, scaffold: Sequence[str], vocabulary: Vocabulary) -> tuple[str, float]:
        """The text so far, and 1 if it is finished."""
        keywords = scaffold[self.cursor - self.pattern.count(BLANK) :]
        words = merge(keywords, [vocabulary.words[i] for i in self.pattern])
        return "".join(spell(words)), float(not self.is_open())


def pick(logits: Tensor, temperature: float, rng: torch.Generator) -> Tensor:
    """Sample from softmax(logits / temperature) by the Gumbel trick, which allows temperature 0."""
    uniform = torch.rand(logits.shape, generator=rng, device=logits.device).clamp(min=1e-20)
    return (logits - temperature * (-uniform.log()).log()).argmax(-1)


class Memory(NamedTuple):
    """The scaffold as the filler reads it. It is computed once for each story."""

    scaffold: Tensor  # (B, K)
    ahead: Tensor  # (B, K + 1, D) each slot with the slots after it
    keys_and_values: list[tuple[Tensor, Tensor]]  # for each layer's cross-attention
    mask: Tensor  # (B, 1, 1, K + 1)


class Filler(nn.Module):
    def __init__(self, config: Config, vocabulary: Vocabulary):
        super().__init__()
        self.config, self.vocabulary = config, vocabulary
        self.word_table = nn.Embedding(len(vocabulary.words), config.width)
        self.ahead_in = nn.Linear(LOOKAHEAD * config.width, config.width, bias=False)
        self.crosses: Any = nn.ModuleList(Attention(config) for _ in range(config.filler_layers))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.filler_layers))
        self.head = Head(config)

    def read(self, scaffold: Tensor) -> Memory:
        scaffold = scaffold.masked_fill((scaffold == END).cumsum(1) > 1, PAD)  # keep one END
        windows = F.pad(scaffold, (0, LOOKAHEAD)).unfold(1, LOOKAHEAD, 1)  # (B, K + 1, LOOKAHEAD)
        ahead = self.ahead_in(self.word_table(windows).flatten(2))
        rotation = rotary(torch.arange(ahead.shape[1], device=ahead.device)[None], self.config)
        keys_and_values = [cross.keys_and_values(norm(ahead), rotation) for cross in self.crosses]
        return Memory(scaffold, ahead, keys_and_values, windows[:, None, None, :, 0] != PAD)

    def forward(
        self, inputs: Inputs, memory: Memory, mask: Tensor, caches: Sequence[Cache] = ()
    ) -> Tensor:
        """(B, T, fillers) logits of the next word of the pattern."""
        ahead = memory.ahead.take_along_dim(inputs.cursor[..., None], 1)
        x = self.word_table(inputs.word) + ahead  # (B, T, D)
        in_story = rotary(inputs.position, self.config)
        in_scaffold = rotary(inputs.cursor, self.config)
        for i, (cross, layer) in enumerate(zip(self.crosses, self.layers, strict=True)):
            x = x + cross(norm(x), in_scaffold, *memory.keys_and_values[i], memory.mask)
            x = layer(x, in_story, mask, caches[i] if caches else None)
        return self.head(x) @ self.word_table.weight[: self.vocabulary.first_keyword].T

    def loss(self, scaffold: Tensor, inputs: Inputs, pattern: Tensor) -> Tensor:
        """Eq. 2, with the pattern as the target: given as an input, it would hold the answers."""
        logits = self(inputs, self.read(scaffold), filler_mask(inputs))
        return cross_entropy(logits[:, :-1], pattern[:, 1:])

    def step(
        self,
        state: Tensor,  # (3, B, S) the word, cursor and position of S sentences in each story
        seen: Tensor,  # (B, cached) which places in the cache hold a word of the story
        memory: Memory,
        caches: Sequence[Cache],
        temperature: float,
        rng: torch.Generator,
    ) -> tuple[Tensor, Tensor]:
        """One pass: (B, S, 2) each sentence's next two choices, and `seen` after it.

        A sentence is fed its last word, and also its next keyword, on the bet that it will choose
        BLANK. If so, the choice after that is ready too. If not, the second choice is PAD, and the
        keyword stays hidden in the cache. This is speculative decoding, with a free draft.
        """
        word, cursor, position = state
        bet = memory.scaffold.gather(1, cursor)
        bet = bet.masked_fill(bet < SENTENCE_ENDS.stop, PAD)  # nothing follows a sentence's end
        fed = torch.cat([state, torch.stack([bet, cursor + 1, position + 1])], 2)  # (3, B, 2·S)

        seen, count = torch.cat([seen, word != PAD], 1), word.shape[1]
        own_bet = torch.eye(2 * count, dtype=torch.bool, device=seen.device)[:, count:]
        mask = [seen[:, None].expand(-1, 2 * count, -1), own_bet.expand(len(seen), -1, -1)]
        inputs = Inputs(fed[0], fed[1], fed[2], turn=torch.zeros_like(fed[0]))
        logits = self(inputs, memory, torch.cat(mask, 2)[:, None], caches)
        choices = BLANK + pick(logits[..., BLANK:], temperature, rng)  # no <unk>, no <space>
        first, second = choices.chunk(2, 1)
        won = (first == BLANK) & (bet != PAD)
        return torch.stack([first, second.where(won, PAD)], 2), torch.cat([seen, won], 1)

    @torch.inference_mode()
    def write(
        self,
        prompt: list[int],
        scaffolds: list[list[int]],
        temperature: float,
        rng: torch.Generator,
    ) -> Iterator[list[list[Sentence]]]:
        """Yield the sentences that follow the prompt in each story, after every pass."""
        device = self.word_table.weight.device
        memory, caches = self.read(pad(scaffolds).to(device)), [Cache() for _ in self.layers]
        is_slot = [self.vocabulary.is_keyword[word] for word in prompt]
        given = filler_inputs(pad([prompt]), pad([is_slot]), torch.tensor([len(prompt)]))

        stories = []  # the prompt's last sentence resumes, and one starts at each later end
        word, cursor, position, _ = (int(column[0, -1]) for column in given)
        for scaffold in scaffolds:
            sentences = [Sentence(word, cursor, position)]
            for slot in range(cursor, len(scaffold) - 1):
                if scaffold[slot] in SENTENCE_ENDS:
                    start = (position // STRIDE + len(sentences)) * STRIDE
                    sentences.append(Sentence(scaffold[slot], slot + 1, start))
            stories.append(sentences)

        before = Inputs(*(column[:, :-1].expand(len(stories), -1).to(device) for column in given))
        seen = before.word != PAD
        if len(prompt) > 1:
            self(before, memory, filler_mask(before), caches)
            yield stories

        while any(sentence.is_open() for story in stories for sentence in story):
            rows = [[sentence for sentence in story if sentence.is_open()] for story in stories]
            words = pad([[sentence.word for sentence in row] for row in rows])
            cursors = pad([[sentence.cursor for sentence in row] for row in rows])
            positions = pad([[sentence.position for sentence in row] for row in rows])
            state = torch.stack([words, cursors, positions]).to(device)
            choices, seen = self.step(state, seen, memory, caches, temperature, rng)
            for row, chosen, scaffold in zip(rows, choices.tolist(), scaffolds, strict=True):
                for sentence, (first, second) in zip(row, chosen, strict=False):
                    sentence.append(first, scaffold)
                    if second != PAD:
                        sentence.append(second, scaffold)
            yield stories


# ------------------------------------------------------------------------------------------------
# Control (§4): a prompt, a pattern and wanted keywords all become slots that are not free

MAX_GIVEN, MAX_WANTED, MAX_STORIES, MAX_STEPS = 200, 10, 256, 256  # limits on a request
MIN_SLOTS, TYPICAL_SLOTS = 8, 72  # the least that follows what was given, and a usual scaffold
BLANKS = re.compile(r"_+")


class Request:
    """Turns what a user typed into a template, and the models' output back into text."""

    def __init__(self, model: SFDiff, prompt: str, wanted: Sequence[str], pattern: str):
        self.vocabulary = vocabulary = model.vocabulary
        self.prompt, self.pattern, self.prompt_words = prompt, pattern, tokenize(prompt)
        words = tokenize(f"{prompt} {BLANKS.sub('_', pattern)}")
        if len(words) - words.count("<space>") - 1 > MAX_GIVEN:
            raise ValueError(f"the prompt and the pattern may have {MAX_GIVEN} words together")
        if len(wanted) > MAX_WANTED:
            raise ValueError(f"at most {MAX_WANTED} keywords can be given")
        if wanted and pattern:
            raise ValueError("a pattern fixes every place: write the keywords into it instead")
        if any("_" in word and word != "_" for word in words[len(self.prompt_words) :]):
            raise ValueError("a blank stands for a whole word, so it cannot touch a letter")

        self.stand_ins = vocabulary.stand_ins(words + tokenize(", ".join(wanted)))
        ids = {word: vocabulary.closest(word) for word in [*words, *wanted]} | self.stand_ins
        self.prompt_ids = [ids[word] for word in self.prompt_words]
        is_blank = [word == "_" and i >= len(self.prompt_words) for i, word in enumerate(words)]
        is_slot = [is_blank[i] or vocabulary.is_keyword[ids[word]] for i, word in enumerate(words)]

        # What each slot was typed as, or "" if it is free: "Lily saw a _" is <begin>, Lily, "".
        self.typed = ["" if is_blank[i] else word for i, word in enumerate(words) if is_slot[i]]
        self.blanks = [slot for slot, word in enumerate(self.typed) if not word]
        span = min(TYPICAL_SLOTS, MAX_SLOTS - len(self.typed) - 2 * MIN_SLOTS)
        for word in wanted:  # spread them through the story
            self.typed += [""] * (span // (len(wanted) + 1) - 1) + [word]

        given, block = len(self.typed), model.config.block
        slots = (given // block + 1) * block if pattern else MAX_SLOTS
        if pattern and not prompt.strip():  # after <begin>, a first blank tends to be "time"
            ids["<begin>"] = PERIOD
        template = Template(
            pinned=pad([[ids[word] if word else PAD for word in self.typed]], slots),
            gaps=gaps_of(split([ids[word] for word in words], is_slot)[1], slots)[None],
            wanted=pad([[ids[word] for word in wanted]], MAX_WANTED),
        )
        banned = ~torch.tensor(vocabulary.is_keyword).repeat(slots, 1)
        banned[:, [BEGIN, BREAK]] = True
        banned[: given + MIN_SLOTS, END] = True
        banned[self.blanks] = ~torch.tensor(vocabulary.is_content)

        device = model.scaffolder.log_prior.device
        self.template = Template(*(part.to(device) for part in template))
        self.banned = banned.to(device)  # (K, V) the words that each slot may not be
        self.allowed = (~self.banned).any(0).nonzero()[:, 0]  # the ids that some slot may be
        self.first_free = [*self.typed, ""].index("")

    def finish(self, scaffold: list[int]) -> list[int]:
        """Cut a denoised scaffold where the pattern ends, or else after its last whole sentence."""
        if self.pattern:
            return scaffold[: len(self.typed)]
        scaffold = scaffold[: scaffold.index(END)] if END in scaffold else scaffold
        return [*scaffold, END] if scaffold[-1] in SENTENCE_ENDS else [*scaffold, PERIOD, END]

    def spell_scaffold(self, scaffold: Sequence[int]) -> list[str]:
        """Ids as words, with typed words and unknown names as the user spelled them."""
        names = {i: name for name, i in self.stand_ins.items()}
        slots = zip(scaffold, self.typed + [""] * len(scaffold), strict=False)
        return [typed or names.get(i, self.vocabulary.words[i]) for i, typed in slots]

    def pieces(self, keywords: list[str], sentences: Sequence[Sentence]) -> list[tuple[str, bool]]:
        """What was typed, unchanged, with what the model added: (piece, is it a keyword?)."""
        if self.pattern:
            first, *rest = BLANKS.split(self.pattern)
            space = " " if self.prompt[-1:].strip() and self.pattern[0].strip() else ""
            pieces = [(self.prompt + space + first, False)]
            for slot, after in zip(self.blanks, rest, strict=True):
                pieces += [(keywords[slot], True), (after, False)]
            return pieces
        pattern = [self.vocabulary.words[i] for sentence in sentences for i in sentence.pattern]
        start = sum(self.vocabulary.is_keyword[i] for i in self.prompt_ids)
        added = spell(self.prompt_words + merge(keywords[start:], pattern))[len(self.prompt_ids) :]
        if self.prompt[-1:].isspace() and added:
            added[0] = added[0].lstrip()
        is_keyword = (word == "<blank>" for word in pattern)
        return [(self.prompt, False), *zip(added, is_keyword, strict=True)]


# ------------------------------------------------------------------------------------------------
# Both stages together

BATCH = 32  # stories that are told at once
FORMAT = 1  # of checkpoints
BUNDLED = Path(__file__).parent / "checkpoints" / "tinystories.pt"


class Batch(NamedTuple):
    scaffold: Tensor  # (B, K) filled with END to the end of its last block, then with PAD
    pattern: Tensor  # (B, T)
    template: Template
    noise: Noise
    inputs: Inputs


@dataclass(frozen=True)
class Story:
    text: str
    scaffold: list[str]
    passes: int  # network calls, one after another, of both stages
    ms: float  # its share of the time that its batch took
    pieces: list[tuple[str, bool]] = field(repr=False)  # the text as (piece, is it a keyword?)


class SFDiff(nn.Module):
    def __init__(self, config: Config, tags: dict[str, str]):
        super().__init__()
        self.config, self.vocabulary = config, Vocabulary(tags, config.keyword_tags)
        self.scaffolder = Scaffolder(config, self.vocabulary)
        self.filler = Filler(config, self.vocabulary)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and (scaffolder loss, filler loss) to report."""
        denoising, forecasting = self.scaffolder.losses(batch.scaffold, batch.template, batch.noise)
        filling = self.filler.loss(batch.scaffold, batch.inputs, batch.pattern)
        return denoising + 0.3 * forecasting + filling, torch.stack([denoising, filling]).detach()

    def generate(
        self,
        prompt: str = "",
        *,
        keywords: str | Sequence[str] = (),
        pattern: str = "",
        n: int = 1,
        seed: int | None = None,
        steps: int = STEPS,
        lag: int = LAG,
        temperature: float = TEMPERATURE,
        watch: Callable[[str, list[tuple[str, float]]], None] | None = None,
    ) -> list[Story]:
        """Tell `n` stories. A request that cannot be met raises ValueError.

        After each pass, `watch` gets the stage's name and the first story's slots or sentences,
        each with a number from 0 to 1 that says how settled it is.
        """
        for name, value, low, high in [
            ("n", n, 1, MAX_STORIES),
            ("steps", steps, 1, MAX_STEPS),
            ("lag", lag, 0, steps),
            ("temperature", temperature, 0, 100),
        ]:
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        listed = keywords if isinstance(keywords, str) else " ".join(keywords)
        request = Request(self, prompt, re.findall(r"[^\s,;<>]+", listed), pattern)
        rng = torch.Generator(self.scaffolder.log_prior.device)
        rng.manual_seed(rng.seed() if seed is None else seed % 2**64)

        stories: list[Story] = []
        while size := min(n - len(stories), BATCH):
            started, passes = time.perf_counter(), 0
            for guess, confidence in self.scaffolder.denoise(request, size, steps, lag, rng):
                passes += 1
                if watch and not stories:
                    slots = request.spell_scaffold(guess[0].tolist())
                    watch("scaffolder", list(zip(slots, confidence[0].tolist(), strict=True)))
            scaffolds = [request.finish(row) for row in guess.tolist()]
            spelled = [request.spell_scaffold(scaffold) for scaffold in scaffolds]

            written: list[list[Sentence]] = [[]] * size
            if not pattern:  # a pattern already has its filler words
                for written in self.filler.write(request.prompt_ids, scaffolds, temperature, rng):
                    passes += 1
                    if watch and not stories:
                        watch("filler", [s.show(spelled[0], self.vocabulary) for s in written[0]])

            ms = 1000 * (time.perf_counter() - started) / size
            for words, sentences in zip(spelled, written, strict=True):
                pieces = request.pieces(words, sentences)
                scaffold = [normalise(word) for word in words if word not in RESERVED[:PERIOD]]
                stories.append(Story("".join(p for p, _ in pieces), scaffold, passes, ms, pieces))
        return stories

    def checkpoint(self) -> dict[str, Any]:
        """Everything that `load` needs, with the weights in half precision."""
        weights = {name: value.half().cpu() for name, value in self.state_dict().items()}
        config, tags = asdict(self.config), self.vocabulary.tags
        return {"format": FORMAT, "config": config, "tags": tags, "weights": weights}


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path}: no such checkpoint")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        is_newer = dict(saved)["format"] > FORMAT
    except Exception as error:  # torch raises many kinds, with pages of advice
        raise ValueError(f"{path}: damaged, unreadable or not an SF-Diff checkpoint") from error
    if is_newer:
        raise ValueError(f"{path}: format {saved['format']} needs a newer SF-Diff")
    return saved


def load(path: str | os.PathLike[str] | None = None, device: str = "cpu") -> SFDiff:
    """Open a checkpoint file or a training run's folder. The default is the bundled model."""
    path = BUNDLED if path is None else Path(path)
    path = path / "model.pt" if path.is_dir() else path
    saved = read_checkpoint(path)
    try:
        model = SFDiff(Config(**saved["config"]), saved["tags"])
        model.load_state_dict(saved["weights"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path}: damaged or not an SF-Diff checkpoint") from error
    return model.to(device).eval()
