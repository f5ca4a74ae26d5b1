"""What the paper needs of text (§3.1): a tag for each word, the split, and training batches."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import sfdiff
from sfdiff import BEGIN, BLANK, BREAK, END, PAD, SENTENCE_ENDS, UNK, Batch, Config, Vocabulary

__all__: list[str] = []

# ------------------------------------------------------------------------------------------------
# Tags

PENN_TAGS = {"NN": "noun", "VB": "verb", "JJ": "adj", "RB": "adv"}
PRONOUNS = {"He", "She", "They", "It", "We", "You", "I", "he", "she", "they", "we"}
AUXILIARIES = re.compile(
    r"(?i)am|is|are|was|were|be|been|being|has|have|had|do|does|did|not|\w+'\w+"
)


def tag_words(stories: Sequence[str], size: int, tagger: Any) -> dict[str, str]:
    """The commonest words, each with the tag that NLTK's tagger most often gives it."""
    counts = Counter(word for story in stories for word in sfdiff.tokenize(story))
    named = Counter(name for story in stories for name in re.findall(r" named (\w+)", story))
    inside = Counter(word for story in stories for word in re.findall(r"[a-z,] ([A-Z]\w*)", story))
    common = [w for w, _ in counts.most_common() if w not in sfdiff.RESERVED and w.isprintable()]
    needed = dict.fromkeys(common[: size + size // 16], 15)  # votes still to collect
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for story in tqdm(stories, desc="tagging", unit=" stories", leave=False):
        for sentence in re.split(r"(?<=[.!?]) ", story):
            words = [w for w in sfdiff.tokenize(sentence) if w not in sfdiff.UNPRINTED]
            if any(needed.get(word, 0) > 0 for word in words):  # the tagger is slow
                for word, tag in tagger.tag([sfdiff.normalise(word) for word in words]):
                    votes[word][PENN_TAGS.get(tag[:2], "filler")] += 1
                    if word in needed:
                        needed[word] -= 1

    def tag_of(word: str) -> str:
        if word in PRONOUNS:
            return "pronoun"
        if not word[0].isalpha() or AUXILIARIES.fullmatch(word):
            return "filler"
        ballot = votes[word.lower()] or votes[word]  # capitals make the tagger see nouns
        tag = max(ballot, key=ballot.__getitem__, default="filler")
        if word.istitle() and named[word] > counts[word] / 100 and word.isalpha():
            return "name"
        return "noun" if word.istitle() and inside[word] > counts[word] / 2 else tag  # Mr. Brown

    def is_positional(word: str) -> bool:  # "Birds" is only "birds" at the start of a sentence
        return word.istitle() and word.lower() in needed and inside[word] < counts[word] / 20

    tags = [(word, tag_of(word)) for word in needed]
    kept = [(word, tag) for word, tag in tags if not (tag == "noun" and is_positional(word))]
    return dict(kept[: size - len(sfdiff.RESERVED)])


# ------------------------------------------------------------------------------------------------
# The split

MAX_WORDS = 512  # longer stories are cut
COUNTED_WORDS = 10_000_000  # the start of a larger text stands for all of it


def cut(ids: list[int], counts: Counter[str]) -> list[list[int]]:
    """A story as pieces that fit the model, each from BEGIN to END. Counts what it had to split."""
    pieces, sentence = [[BEGIN]], []
    for i, word in enumerate(ids[1:], 2):
        sentence.append(word)
        if word not in SENTENCE_ENDS and i < len(ids):
            if len(sentence) < sfdiff.MAX_SENTENCE:
                continue
            sentence.append(BREAK)
            counts["sentence splits"] += 1
        if len(pieces[-1]) + len(sentence) >= MAX_WORDS:
            pieces.append([BEGIN])
            counts["story splits"] += 1
        pieces[-1] += sentence
        sentence = []
    return [[*piece, END] for piece in pieces]


def split(ids: np.ndarray, is_slot: np.ndarray) -> tuple[list[int], list[int]]:
    """A story as (scaffold, pattern)."""
    return ids[is_slot].tolist(), np.where(is_slot, BLANK, ids).tolist()


def count_words(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    return 1.0 + np.bincount(ids[:COUNTED_WORDS], minlength=len(vocabulary.words))


def log_prior(ids: np.ndarray, vocabulary: Vocabulary) -> Tensor:
    """Roughly log p(word) in a slot. The network learns to correct it."""
    counts = count_words(ids, vocabulary) * vocabulary.in_slots
    return torch.from_numpy(np.log(counts / counts.sum())).float()


def word_vectors(ids: np.ndarray, size: int, width: int) -> Tensor:
    """(V, D) embeddings to start from: words are alike if they have the same neighbours.

    This is the SVD of smoothed pointwise mutual information (Levy and Goldberg, 2014). It takes
    seconds, and spares a short run from learning it by gradient descent.
    """
    words, columns = torch.from_numpy(ids[:3_000_000].astype(np.int64)), min(size, 1024)
    rank = torch.bincount(words, minlength=size).argsort(descending=True, stable=True).argsort()
    neighbours, parts = rank[words].clamp(max=columns - 1), []  # rare ones share the last column
    for distances in ([1], [-1], [*range(-10, -1), *range(2, 11)]):  # before, after, and nearby
        counts = torch.zeros(size, columns)
        for distance in distances:
            counts.index_put_((words, neighbours.roll(distance)), torch.ones(1), accumulate=True)
        by_chance = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum()
        parts.append(((counts + 1) / (by_chance + 1)).log())
    left, strength, _ = torch.svd_lowrank(torch.cat(parts, 1), min(width, size))
    spread = torch.nn.init.orthogonal_(torch.empty(len(strength), width))  # over all D dimensions
    vectors = F.normalize((left * strength.sqrt()) @ spread)
    jitter = 0.1 * F.normalize(torch.randn(size, width))  # for words whose counts are the same
    return F.normalize(vectors + jitter) * width**0.5


# ------------------------------------------------------------------------------------------------
# Batches

WORDS_A_STORY = 256  # a batch of longer stories has fewer of them, which bounds its memory


def batch_order(
    lengths: np.ndarray, size: int, seed: int, skip: int = 0, processes: int = 1
) -> Iterator[np.ndarray]:
    """Endless batches of the indices of stories of similar length, the same for the same seed."""
    falling, starts = -np.sort(-lengths), [0]
    while starts[-1] < len(lengths):
        fitting = size * WORDS_A_STORY // falling[starts[-1]]
        starts.append(starts[-1] + processes * max(1, min(size, fitting)))
    first_epoch, skip = divmod(skip, len(starts) - 1)
    for epoch in itertools.count(first_epoch):
        rng = np.random.default_rng([seed, epoch])
        order = np.argsort(-lengths * rng.uniform(0.98, 1.02, len(lengths)))
        for i in rng.permutation(len(starts) - 1)[skip:]:
            stop = min(starts[i + 1], len(order))  # the last batch reaches back, to be full
            yield order.take(range(stop - starts[i + 1] + starts[i], stop), mode="wrap")
        skip = 0


def name_groups(ids: np.ndarray, vocabulary: Vocabulary) -> list[list[int]]:
    """The names that are mostly followed by "he", and those mostly followed by "she"."""
    names, ids = sorted(vocabulary.classes["name"]), ids[:COUNTED_WORDS]
    pronouns = {i: w.lower() for w, i in vocabulary.ids.items() if w.lower() in ("he", "she")}
    mentions = ids[np.isin(ids, [*names, *pronouns])].tolist()
    pairs = Counter(itertools.pairwise(pronouns.get(word, word) for word in mentions))
    return [
        [name for name in names if pairs[name, own] > 3 * pairs[name, other]]
        for own, other in [("he", "she"), ("she", "he")]
    ]


def rename(
    stories: Sequence[list[int]], groups: list[list[int]], seed: Sequence[int]
) -> list[list[int]]:
    """In a third of the stories, shuffle the names of each group.

    Five names make half of TinyStories' mentions, so a model learns little about the others.
    """
    rng, renamed = np.random.default_rng([*seed, 1]), []  # not the draws of `make_batch`
    for story in stories:
        new: dict[int, int] = {}
        if rng.random() < 1 / 3:
            for group in groups:
                new.update(zip(group, rng.permutation(group).tolist(), strict=True))
        renamed.append([new.get(word, word) for word in story])
    return renamed


class Given(NamedTuple):
    """The part of a training story that we pretend a user gave. The arrays are over its words."""

    prompt_length: int
    pattern_length: int  # with the prompt, whose pattern is known too
    is_slot: np.ndarray
    is_pinned: np.ndarray
    wanted: list[int]


def pretend_request(ids: np.ndarray, vocabulary: Vocabulary, rng: np.random.Generator) -> Given:
    """Half of all stories get a prompt, most often short. Some get keywords, or an ending."""
    index, is_slot = np.arange(len(ids)), np.array([vocabulary.is_keyword[i] for i in ids])
    is_content = np.array([i in vocabulary.content or i == UNK for i in ids.tolist()])
    ends = index[np.isin(ids, SENTENCE_ENDS)][:-2]  # without the last sentence's, and END
    kind = rng.random()
    prompt_length = 1 + (kind < 0.5) * int((len(ids) - 1) * rng.random() ** 4)
    # Users often type whole sentences. If only patterns stopped at a full stop, as many do at
    # their story's last, the scaffolder would take such a prompt for the end of a story.
    if kind < 0.25 and len(later := ends[ends >= prompt_length]):
        prompt_length = 1 + int(later[0])
    is_pinned, wanted = index < prompt_length, []
    if rng.random() < 0.2:  # keywords: of any class, and a common word no likelier than a rare one
        shuffled = rng.permutation(index[is_content & ~is_pinned])
        distinct = shuffled[np.unique(ids[shuffled], return_index=True)[1]]
        spots = rng.permutation(distinct)[: rng.integers(1, 7)]
        is_slot[spots] = is_pinned[spots] = True
        wanted = ids[spots].tolist()
    if rng.random() < 0.15:  # an ending: the last sentence or two
        in_ending = index > max([prompt_length, *ends[-rng.integers(1, 3) :][:1]])
        is_pinned |= in_ending
        wanted += ids[in_ending & is_slot & is_content].tolist()
    wanted = list(dict.fromkeys(wanted))[: sfdiff.MAX_WANTED]
    return Given(prompt_length, prompt_length, is_slot, is_pinned, wanted)


def pretend_pattern(ids: np.ndarray, vocabulary: Vocabulary, rng: np.random.Generator) -> Given:
    """A pattern, after a prompt at times. Most often all its content words are blanks."""
    index, is_keyword = np.arange(len(ids)), np.array([vocabulary.is_keyword[i] for i in ids])
    is_content = np.array([i in vocabulary.content or i == UNK for i in ids.tolist()])
    prompt_length = 1 + (rng.random() < 0.3) * int(rng.integers(30))
    pattern_length = min(len(ids) - 1, prompt_length + int(rng.integers(5, 300)))
    in_pattern = (index >= prompt_length) & (index < pattern_length)
    is_blank = in_pattern & is_content & (rng.random(len(ids)) > rng.uniform(-1, 0.8))
    is_pinned = (index < max(1, pattern_length)) & ~is_blank
    return Given(prompt_length, pattern_length, is_keyword | is_blank, is_pinned, [])


SHORTLIST = 256  # about this many words are drawn for a softmax, beside the batch's own


def listing_chances(ids: np.ndarray, vocabulary: Vocabulary) -> Tensor:
    """(2, V) each word's chance of being drawn, for the scaffolder and for the filler."""
    in_patterns = torch.tensor(np.where(vocabulary.is_keyword, 0, count_words(ids, vocabulary)))
    log_counts = torch.stack([log_prior(ids, vocabulary), in_patterns.float().log()])
    return (SHORTLIST * (0.75 * log_counts).softmax(1)).clamp(max=1)  # flatter than the counts


def shortlist(said: Tensor, chance: Tensor, rng: torch.Generator) -> sfdiff.Shortlist:
    """A sampled softmax, which saves time: the words said, and a draw of the others.

    A word drawn one time in ten counts ten times, so the softmax's sum is right on average.
    """
    chance = chance.index_fill(0, said.flatten(), 1)
    words = (torch.rand(len(chance), generator=rng) < chance).nonzero()[:, 0]
    return sfdiff.Shortlist(words, -chance[words].log())


def make_batch(
    stories: Sequence[list[int]],
    vocabulary: Vocabulary,
    config: Config,
    seed: Sequence[int],
    chances: Tensor | None = None,  # without them, both losses are exact
) -> Batch:
    rng, arrays = np.random.default_rng(seed), [np.array(story) for story in stories]
    requests = [pretend_request(ids, vocabulary, rng) for ids in arrays]
    halves = [split(ids, given.is_slot) for ids, given in zip(arrays, requests, strict=True)]
    keywords = sfdiff.pad([scaffold for scaffold, _ in halves], multiple=config.block)  # (B, K)
    # A CPU prepares a matrix product anew for each new shape, so T comes in few sizes.
    pattern = sfdiff.pad([pattern for _, pattern in halves], multiple=8)  # (B, T)
    prompt_lengths = torch.tensor([given.prompt_length for given in requests])
    fed = sfdiff.filler_inputs(sfdiff.pad(stories, multiple=8), pattern == BLANK, prompt_lengths)

    rows, slots = [], keywords.shape[1]
    for ids, given in zip(arrays, requests, strict=True):
        # A pattern leaves the filler nothing to do, so only the scaffolder is given one. It may
        # start at any sentence, since a user's seldom starts with "Once upon a time".
        if rng.random() < 0.25:
            ends = np.flatnonzero(np.isin(ids, SENTENCE_ENDS))
            start = rng.choice(ends[: len(ends) // 2]) * (rng.random() < 0.7)
            ids = np.concatenate([[BEGIN], ids[start + 1 :]])
            given = pretend_pattern(ids, vocabulary, rng)
        scaffold, shown = split(ids, given.is_slot)
        pinned = np.where(given.is_pinned, ids, PAD)[given.is_slot].tolist()
        rest = -len(scaffold) % config.block  # END fills the last block
        scaffold, pinned = scaffold + [END] * rest, pinned + pinned[-1:] * rest
        gaps = sfdiff.gaps_of(shown[: given.pattern_length], slots)
        rows.append((scaffold[:slots], pinned[:slots], gaps, given.wanted))

    scaffolds, pins, all_gaps, wanted = zip(*rows, strict=True)
    template = sfdiff.Template(
        sfdiff.pad(pins, slots), torch.tensor(all_gaps), sfdiff.pad(wanted, sfdiff.MAX_WANTED)
    )
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
    noise = sfdiff.draw_noise(len(rows), slots, config, generator)
    if chances is None:
        chances = torch.tensor([(1.0, not is_keyword) for is_keyword in vocabulary.is_keyword]).T
    planned, targets = sfdiff.pad(scaffolds, slots), F.pad(pattern[:, 1:], (0, 1), value=PAD)
    for_slots = shortlist(planned, chances[0], generator)
    for_pattern = shortlist(targets, chances[1], generator)
    return Batch(planned, template, noise, keywords, *fed, targets, for_slots, for_pattern)
