"""Quality: SF-Diff against the GPTs, and against changed versions of itself."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch

import data
import sfdiff
from bench import quality, stages
from bench.gpt import GPT
from bench.quality import Judge
from bench.report import Table
from bench.speed import words_in
from sfdiff import Request, SFDiff

HEADLINE, EXPERIMENT, SCHEDULE = 224, 64, 32  # stories in a row of a table


def tell(model: SFDiff, n: int, steps: int = sfdiff.STEPS, lag: int = sfdiff.LAG) -> list[str]:
    return [story.text for story in model.generate(n=n, seed=0, steps=steps, lag=lag)]


def matched_temperature(gpt: GPT, across: float) -> float:
    """Bisect for the temperature at which the GPT's stories differ as much as SF-Diff's do."""
    low, high = 0.48, 1.12
    for _ in range(6):
        middle = (low + high) / 2
        openings = gpt.tell(HEADLINE, 0, middle, limit=120)
        too_alike = quality.diversity(openings)["Across"] < across
        low, high = (middle, high) if too_alike else (low, middle)
    return round((low + high) / 2, 3)


def headline(
    judge: Judge, model: SFDiff, gpts: dict[str, GPT], real: list[str], training: Sequence[Path]
) -> Table:
    ours = tell(model, HEADLINE)
    sets = [("real stories", "", real[:HEADLINE]), ("SF-Diff", f"{sfdiff.TEMPERATURE}", ours)]
    for name, gpt in gpts.items():
        temperature = matched_temperature(gpt, quality.diversity(ours)["Across"])
        sets.append((name, f"{temperature}", gpt.tell(HEADLINE, 0, temperature)))
    return [
        {"Model": name, "Temperature": temperature}
        | judge.score(stories, whole=True)
        | {"Copied": f"{quality.copied(stories, data.read_stories(training)):.1%}"}
        for name, temperature, stories in sets
    ]


def is_word(model: SFDiff, i: int) -> bool:
    """Experiments leave punctuation in its slots, so that sentences keep their lengths."""
    return i >= model.vocabulary.first_keyword


def corrupt(model: SFDiff, scaffolds: list[list[int]], share: float) -> list[list[int]]:
    """Replace a share of the keywords with ones drawn from all the scaffolds together."""
    rng = random.Random(0)
    pool = [i for scaffold in scaffolds for i in scaffold if is_word(model, i)]
    return [
        [rng.choice(pool) if is_word(model, i) and rng.random() < share else i for i in scaffold]
        for scaffold in scaffolds
    ]


def shuffle(model: SFDiff, scaffold: list[int]) -> list[int]:
    words = [i for i in scaffold if is_word(model, i)]
    random.Random(0).shuffle(words)
    return [words.pop() if is_word(model, i) else i for i in scaffold]


def meaning(judge: Judge, model: SFDiff, real: list[str]) -> Table:
    generated, _ = stages.plan(model, Request(model, "", [], ""), EXPERIMENT)
    kinds = {
        "real": stages.real_scaffolds(model, real[:EXPERIMENT]),
        "generated": generated,
        "generated, shuffled within a story": [shuffle(model, row) for row in generated],
        "random": corrupt(model, generated, 1.0),
    }
    return [{"Keywords": k} | judge.score(stages.fill(model, rows)) for k, rows in kinds.items()]


def schedules(judge: Judge, model: SFDiff) -> Table:
    return [
        {"Steps": steps, "Lag": lag} | judge.score(tell(model, SCHEDULE, steps, lag))
        for steps, lag in stages.SCHEDULES
    ]


def sampler(judge: Judge, model: SFDiff, real: list[str]) -> Table:
    """The sampler's constants, changed one at a time."""
    sets = {"real stories": real[:EXPERIMENT], "defaults": tell(model, EXPERIMENT)}
    for name, value in [("GUIDANCE", 0), ("PENALTY", 0), ("NOISE", 0.9), ("NOISE", 1.5)]:
        with patch.object(sfdiff, name, value):
            sets[f"{name} = {value}"] = tell(model, EXPERIMENT)
    return [
        {"Sampler": name} | judge.score(texts) | {"Words": sum(map(words_in, texts)) // len(texts)}
        for name, texts in sets.items()
    ]


def bundled(judge: Judge, device: torch.device) -> Table:
    return [
        {"Checkpoint": path.name} | judge.score(tell(sfdiff.load(path, str(device)), EXPERIMENT))
        for path in sorted(sfdiff.BUNDLED.parent.glob("*.pt"), reverse=True)
    ]


def corruption(judge: Judge, model: SFDiff, real: list[str]) -> Table:
    scaffolds = stages.real_scaffolds(model, real[:EXPERIMENT])
    return [
        {"Replaced": f"{share:.0%}"}
        | judge.score(stages.fill(model, corrupt(model, scaffolds, share)))
        for share in (0, 0.1, 0.2, 0.35, 0.5)
    ]


def paper(judge: Judge, variants: dict[str, SFDiff]) -> Table:
    rows = [
        ("our defaults", "default", sfdiff.LAG),
        ("all at once", "default", 0),
        ("Eq. 1", "eps", sfdiff.LAG),
        ("four keyword classes", "four-classes", sfdiff.LAG),
        ("all three: the paper", "paper", 0),
    ]
    return [
        {"Recipe": row} | judge.score(tell(variants[run], EXPERIMENT, lag=lag))
        for row, run, lag in rows
    ]


def patterns(judge: Judge, model: SFDiff, real: list[str]) -> Table:
    """Blank every content word in the first 40 words of real stories, and fill them in again."""
    vocabulary = model.vocabulary
    originals = [" ".join(story.split()[:40]) for story in real[:EXPERIMENT]]
    content = {word for word, i in vocabulary.ids.items() if vocabulary.is_content[i]}
    blanked = [
        "".join(sfdiff.spell(["_" if word in content else word for word in sfdiff.tokenize(text)]))
        for text in originals
    ]
    sets: dict[str, list[str]] = {"real words": originals, "sees the pattern": [], "does not": []}
    for seed, pattern in enumerate(blanked):
        request = Request(model, "", [], pattern)
        for name in ("sees the pattern", "does not"):
            (scaffold,), _ = stages.plan(model, request, 1, seed)
            pieces = request.pieces(request.spell_scaffold(scaffold), [])
            sets[name].append("".join(text for text, _ in pieces))
            request.template = request.template._replace(
                gaps=torch.zeros_like(request.template.gaps)
            )
    expected = [re.escape(pattern).replace("_", r"\w+") for pattern in blanked]
    return [
        {"Scaffolder": name}
        | {"Exact": f"{sum(map(bool, map(re.fullmatch, expected, texts))) / len(texts):.0%}"}
        | judge.score(texts)
        for name, texts in sets.items()
    ]
