"""SF-Diff's two stages run apart, so that an experiment can step in between them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import sfdiff
from sfdiff import BATCH, Request, SFDiff

SCHEDULES = [(steps, lag) for steps in (4, 8, 16, 32) for lag in (0, 1, steps // 2, steps)]


def generator(model: torch.nn.Module, seed: int) -> torch.Generator:
    return torch.Generator(next(model.parameters()).device).manual_seed(seed)


def plan(
    model: SFDiff,
    request: Request,
    n: int,
    seed: int = 0,
    steps: int = sfdiff.STEPS,
    lag: int = sfdiff.LAG,
    use_cache: bool = True,
) -> tuple[list[list[int]], int]:
    """`n` scaffolds, and the passes that the last batch of them took."""
    rng, scaffolds = generator(model, seed), []
    for start in range(0, n, BATCH):
        size = min(BATCH, n - start)
        passes = list(model.scaffolder.denoise(request, size, steps, lag, rng, use_cache))
        scaffolds += [request.finish(row) for row in passes[-1][0].tolist()]
    return scaffolds, len(passes)


def fill(
    model: SFDiff, scaffolds: Sequence[list[int]], temperature: float = sfdiff.TEMPERATURE
) -> list[str]:
    request, rng, stories = Request(model, "", [], ""), generator(model, 0), []
    for start in range(0, len(scaffolds), BATCH):
        batch = list(scaffolds[start : start + BATCH])
        *_, written = model.filler.write(request.prompt_ids, batch, temperature, rng)
        for scaffold, sentences in zip(batch, written, strict=True):
            pieces = request.pieces(request.spell_scaffold(scaffold), sentences)
            stories.append("".join(text for text, _ in pieces))
    return stories


def real_scaffolds(model: SFDiff, stories: Sequence[str]) -> list[list[int]]:
    vocabulary, scaffolds = model.vocabulary, []
    for story in stories:
        ids = vocabulary.encode(sfdiff.tokenize(story))
        keywords = [i for i in ids if vocabulary.is_keyword[i]][: sfdiff.MAX_SLOTS]
        scaffolds.append(Request(model, "", [], "").finish(keywords))
    return scaffolds
