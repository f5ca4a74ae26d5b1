"""How good a set of stories is: perplexity under outside judges, diversity, and defects."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

import sfdiff

JUDGE, SECOND_JUDGE = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
OPENING_TOKENS, OPENING_WORDS, SET_SIZE = 100, 80, 32
SENTENCE = re.compile(r'.*?(?<!Mr)(?<!Mrs)(?<!Dr)[.!?]+"?(?= |$)')
NEVER_PROPER = "He|She|They|It|We|You|The|A|And|But|Then|His|Her|When|Everyone|One|There|This|That"
WRONG_CAPITAL = re.compile(rf'[a-z,] ({NEVER_PROPER})\b|(?<!\.)[.!?] [a-z]|(?<!\.)\." [a-z]')


def words_of(story: str) -> list[str]:
    return re.findall(r"[\w']+", story.lower())


def sentences_of(story: str) -> list[str]:
    return [sentence.strip() for sentence in SENTENCE.findall(story)] or [story]


def across(stories: Sequence[str]) -> float:
    """The share of distinct word pairs in the openings of each set of 32 stories."""
    openings = [words for story in stories if (words := words_of(story)[:OPENING_WORDS])]
    shares = []
    for start in range(0, max(1, len(openings) - SET_SIZE + 1), SET_SIZE):
        pairs = [pair for words in openings[start : start + SET_SIZE] for pair in pairwise(words)]
        shares.append(len(set(pairs)) / len(pairs))
    return round(statistics.mean(shares), 3)


def is_taken_over(story: str, tags: dict[str, str]) -> bool:
    """Whether one content word is 8% or more of the story's tokens."""
    tokens = [word for word in sfdiff.tokenize(story) if word not in sfdiff.UNPRINTED]
    content = Counter(
        w.lower() for w in tokens if w.isalpha() and tags.get(w) not in ("filler", "pronoun")
    )
    return max(content.values(), default=0) >= 0.08 * len(tokens)


def has_unpaired_quote(story: str) -> bool:
    return bool("".join(word for word in sfdiff.tokenize(story) if word in "“”").replace("“”", ""))


def repeats_a_sentence(story: str) -> bool:
    long = [sentence for sentence in sentences_of(story) if len(sentence.split()) >= 4]
    return len(set(long)) < len(long)


def has_echo(story: str, tags: dict[str, str]) -> bool:
    """Whether a name or noun comes twice with no sentence end or quote mark between."""
    clauses = (Counter(sfdiff.tokenize(part)) for part in re.split('[.!?"]', story))
    return any(n > 1 and tags.get(w) in ("name", "noun") for c in clauses for w, n in c.items())


def topics(text: str, tags: dict[str, str]) -> set[str]:
    """A text's names and nouns, but for the "time" and "day" of a stock opening."""
    words = [word for word in sfdiff.tokenize(text) if word.isalpha()]
    return {w.lower() for w in words if tags.get(w, "noun") in ("noun", "name")} - {"time", "day"}


def recurring(sources: Sequence[str], texts: Sequence[str], tags: dict[str, str]) -> float:
    """The share of each source's names and nouns that occur in the text beside it."""
    return statistics.fmean(
        word in re.findall(r"\w+", text.lower())
        for source, text in zip(sources, texts, strict=True)
        for word in topics(source, tags)
    )


def mean_words(stories: Sequence[str]) -> int:
    return round(statistics.fmean(len(story.split()) for story in stories))


def defects(stories: Sequence[str], prompts: Sequence[str], tags: dict[str, str]) -> dict[str, Any]:
    halves = [story[len(story) // 2 :] for story in stories]
    return {
        "Takeover": f"{statistics.fmean(is_taken_over(story, tags) for story in stories):.1%}",
        "Repeat": f"{statistics.fmean(map(repeats_a_sentence, stories)):.1%}",
        "Echo": f"{statistics.fmean(has_echo(story, tags) for story in stories):.0%}",
        "Unpaired": f"{statistics.fmean(map(has_unpaired_quote, stories)):.1%}",
        "Capital": f"{statistics.fmean(bool(WRONG_CAPITAL.search(s)) for s in stories):.1%}",
        "Words": mean_words(stories),
        "Recall": f"{recurring(prompts, halves, tags):.0%}" if any(prompts) else "",
    }


def rambling(stories: Sequence[str]) -> dict[str, Any]:
    lessons = [len(re.findall(r"(?i)\b(?:learn|moral)", story)) for story in stories]
    return {
        'Past "The end."': sum(bool(re.search(r"The [eE]nd\. ", story)) for story in stories),
        'Four of "learn" or "moral"': sum(count >= 4 for count in lessons),
        "Words": mean_words(stories),
    }


class Judge:
    def __init__(self, device: torch.device, name: str = JUDGE):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=sfdiff.precision(device))
        self.model.to(device)

    @torch.inference_mode()
    def losses(self, stories: Sequence[str], limit: int) -> list[list[float]]:
        """The negative log-likelihood of each token after the first."""
        rows, losses = [self.tokenizer(story).input_ids[:limit] for story in stories], []
        for start in range(0, len(rows), 4):
            ids = sfdiff.pad(rows[start : start + 4]).to(self.model.device)
            logits = self.model(ids, use_cache=False).logits
            for i, row in enumerate(rows[start : start + 4]):
                predicted, targets = logits[i, : len(row) - 1].float(), ids[i, 1 : len(row)]
                losses.append(F.cross_entropy(predicted, targets, reduction="none").tolist())
        return [row for row in losses if row]

    def score(self, stories: Sequence[str], limit: int = OPENING_TOKENS) -> dict[str, Any]:
        """Perplexity over all the openings together, its standard error, and diversity."""
        losses = self.losses(stories, limit)
        perplexity = math.exp(statistics.fmean(x for story in losses for x in story))
        error = perplexity * statistics.stdev(map(statistics.fmean, losses)) / len(losses) ** 0.5
        return {"Perplexity": round(perplexity, 1), "±": round(error, 1), "Across": across(stories)}
