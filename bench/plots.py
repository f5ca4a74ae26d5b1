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


def frontier(results: dict[str, Table]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    perplexity = {row["Model"]: row["Perplexity"] for row in results["quality"]}
    schedules = zip(results["schedules"], results["schedule-speed"], strict=True)
    for i, (row, timing) in enumerate(schedules):
        point = timing["ms"], row["Perplexity"]
        axes.scatter(*point, color="C0")
        label = f"  {row['Steps']}/{row['Lag']}/{row['Buffer']}  "
        side = "top" if i % 2 else "bottom"  # similar schedules' labels must not overlap
        axes.annotate(label, point, fontsize=8, color="C0", rotation=90, ha="center", va=side)
    for row in results["latency"]:
        point, name = (row["ms, fastest"], perplexity[row["Model"]]), row["Model"]
        axes.scatter(*point, s=160, marker="*", color="C0" if name == "SF-Diff" else "C1")
        axes.annotate(name, point, xytext=(0, -18), textcoords="offset points", ha="center")
    axes.axhline(perplexity["real stories"], color="black", linestyle=":", label="real stories")
    axes.margins(0.1)  # room for the labels
    axes.set(xscale="log", xlabel="ms for a story", ylabel="judge's perplexity", ylim=(5, None))
    axes.set_title("Lower left is better. Dots are SF-Diff's steps/lag/buffer, on one core")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend()
    return figure


def wavefront(model: sfdiff.SFDiff) -> Figure:
    """How sure each slot is after each pass, under three lags."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, lag in zip(figure.subplots(1, 3), (1, 3, 6), strict=True):
        rows: list[list[float]] = []
        model.plan(
            seed=1, lag=lag, watch=lambda _, slots, to=rows: to.append([p for _, p in slots])
        )
        sure = torch.tensor([(row + [0] * 80)[:80] for row in rows]).T  # (slots, passes)
        image = axes.imshow(sure, aspect="auto", vmin=0, vmax=1, cmap="Blues", interpolation="none")
        axes.set(title=f"--lag {lag}", xlabel="pass", ylabel="slot", yticks=range(0, 80, 16))
        axes.locator_params("x", integer=True)
    figure.colorbar(image, label="probability of the best guess")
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
    frontier(results).savefig(DOCS / "latency.png", dpi=90)
    wavefront(model).savefig(DOCS / "wavefront.png", dpi=90)
    embeddings(model).savefig(DOCS / "embeddings.png", dpi=90)
