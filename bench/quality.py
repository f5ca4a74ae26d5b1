"""How good a set of stories is: perplexity under an outside judge, diversity, and copying."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

import train

JUDGE = "HuggingFaceTB/SmolLM2-135M"
OPENING_TOKENS, OPENING_WORDS, SET_SIZE, RUN = 100, 80, 32, 8


def words_of(story: str) -> list[str]:
    return re.findall(r"[\w']+", story.lower())


def diversity(stories: Sequence[str]) -> dict[str, float]:
    """In the openings: distinct words within a story, and distinct pairs in each set of 32."""
    openings = [words for story in stories if (words := words_of(story)[:OPENING_WORDS])]
    shares = []
    for start in range(0, max(1, len(openings) - SET_SIZE + 1), SET_SIZE):
        pairs = [pair for words in openings[start : start + SET_SIZE] for pair in pairwise(words)]
        shares.append(len(set(pairs)) / len(pairs))
    within = statistics.mean(len(set(words)) / len(words) for words in openings)
    return {"Within": round(within, 2), "Across": round(statistics.mean(shares), 3)}


def runs_of(story: str) -> Iterator[tuple[str, ...]]:
    words = words_of(story)
    return zip(*(words[i:] for i in range(RUN)), strict=False)


def copied(stories: Sequence[str], training: Iterable[str]) -> float:
    """The share of the stories' 8-word runs that occur in the training text."""
    runs = [run for story in stories for run in runs_of(story)]
    unseen = set(runs)
    for story in training:
        unseen.difference_update(runs_of(story))
    return sum(run not in unseen for run in runs) / len(runs)


class Judge:
    def __init__(self, device: torch.device):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(JUDGE)
        self.model: Any = AutoModelForCausalLM.from_pretrained(JUDGE, dtype=train.precision(device))
        self.model.to(device)

    @torch.inference_mode()
    def losses(self, story: str, limit: int | None) -> list[float]:
        """The negative log-likelihood of each token after the first."""
        ids = torch.tensor([self.tokenizer(story).input_ids[:limit]], device=self.model.device)
        logits = self.model(ids, use_cache=False).logits[0, :-1].float()
        return F.cross_entropy(logits, ids[0, 1:], reduction="none").tolist()

    def score(self, stories: Sequence[str], whole: bool = False) -> dict[str, float]:
        """Perplexity over all the openings together, its standard error, and diversity."""
        losses = [self.losses(story, None if whole else OPENING_TOKENS) for story in stories]
        openings = [story[: OPENING_TOKENS - 1] for story in losses if story]
        opening = math.exp(statistics.fmean(x for story in openings for x in story))
        error = opening * statistics.stdev(map(statistics.fmean, openings)) / len(openings) ** 0.5
        row = {"Perplexity": round(opening, 1), "±": round(error, 1)}
        if whole:
            row["Whole story"] = round(math.exp(statistics.fmean(sum(losses, []))), 1)
        return row | diversity(stories)
