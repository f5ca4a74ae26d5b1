"""The still pictures of the docs."""

from __future__ import annotations

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

import sfdiff
from bench.report import DOCS, Table

GROUPS = {
    "names": "Lily Tim Tom Ben Max Sam Sue Mia Lucy Anna",
    "animals": "bird dog cat bear fish bug rabbit mouse frog squirrel",
    "places": "park house garden room forest store pond kitchen town yard",
    "pronouns": "He She They he she they",
    "sentence ends": ". ! ?",
}


def quality_and_latency(results: dict[str, Table]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows = [a | b for a, b in zip(results["schedules"], results["schedule-speed"], strict=True)]
    families = {
        "SF-Diff, all at once": [row for row in rows if row["Lag"] == 0],
        "SF-Diff, MultiBD": [row for row in rows if 0 < row["Lag"] < row["Steps"]],
        "SF-Diff, SingleBD": [row for row in rows if row["Lag"] == row["Steps"]],
    }
    for (label, family), colour in zip(families.items(), ["C7", "C0", "C9"], strict=True):
        points = [(row["ms, story"], row["Perplexity"]) for row in family]
        left.scatter(*zip(*points, strict=True), label=label, color=colour)
    perplexity = {row["Model"]: row["Perplexity"] for row in results["quality"]}
    for row, colour in zip(results["latency"], ["C0", "C1", "C2"], strict=True):
        name = row["Model"]
        left.scatter(row["ms"], perplexity[name], s=180, marker="*", color=colour, label=name)
        points = [(length["Words"], length[name]) for length in results["length"]]
        right.plot(*zip(*points, strict=True), "o-", color=colour, label=name)
    left.axhline(perplexity["real stories"], color="black", linestyle=":", label="real stories")
    left.set(xscale="log", xlabel="ms for a story", ylabel="judge's perplexity", ylim=(0, None))
    left.set(title="Quality against latency (lower left is better)")
    left.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    left.xaxis.set_major_formatter(ScalarFormatter())
    left.xaxis.set_minor_formatter(NullFormatter())
    left.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    right.set(xlabel="words", ylabel="ms", title="Latency against length", ylim=(0, None))
    right.legend()
    return figure


@torch.no_grad()
def embeddings(model: sfdiff.SFDiff) -> Figure:
    """y/r² for five kinds of keyword, on the plane that best separates the kinds."""
    everything, ids = model.scaffolder.candidates().u.cpu(), model.vocabulary.ids
    groups = {name: torch.tensor([ids[w] for w in words.split()]) for name, words in GROUPS.items()}
    centres = torch.stack([everything[group].mean(0) for group in groups.values()])
    plane = torch.linalg.svd(centres - centres.mean(0)).Vh[:2].T  # (E, 2)
    figure, rng = Figure(figsize=(11, 3), layout="constrained"), torch.Generator().manual_seed(0)
    for axes, r in zip(figure.subplots(1, 4), [1.0, 2.5, 5.0, None], strict=True):
        for name, group in groups.items():
            points = everything[group.repeat(60 // len(group))]
            if r:
                epsilon = torch.randn(points.shape, generator=rng)
                points = sfdiff.add_noise(points, torch.tensor(r), epsilon) / r**2
            axes.scatter(*(points @ plane).T.numpy(), s=9, label=name)
        axes.set(xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), xticks=[], yticks=[], aspect="equal")
        axes.set_title(f"r = {r}" if r else "no noise: u")
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def draw(results: dict[str, Table], model: sfdiff.SFDiff) -> None:
    quality_and_latency(results).savefig(DOCS / "latency.png", dpi=90)
    embeddings(model).savefig(DOCS / "embeddings.png", dpi=90)
