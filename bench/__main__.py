"""Train what is missing, measure, and rewrite the tables and pictures of the docs."""

from __future__ import annotations

import argparse
import functools
import platform
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import data
import sfdiff
import train
from bench import experiments, gpt, graphs, report, scale, speed
from bench.quality import Judge
from sample import choose_device, one_line_errors

FOUR_CLASSES = ["--keyword-tags", ",".join(sfdiff.CONTENT_TAGS)]
VARIANTS = {
    "default": [],
    "eps": ["--loss", "eps"],
    "four-classes": FOUR_CLASSES,
    "paper": [*FOUR_CLASSES, "--loss", "eps"],
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the stories that the checkpoint was trained on")
    add("--valid", type=Path, required=True, help="at least 224 other real stories")
    add("--checkpoint", type=Path, default=sfdiff.BUNDLED, help="of the cpu preset")
    add("--minutes", type=float, default=150, help="of training for gpt; small-gpt gets half")
    add("--short", type=float, default=8, help="minutes for each variant of SF-Diff")
    add("--runs", type=Path, default=Path("runs"), help="where trained models are kept")
    add("--only", nargs="*", metavar="TABLE", help="measure only these; none: redraw the docs")
    add("--device")
    return parser.parse_args()


def main() -> None:
    args = parse()
    torch.set_flush_denormal(True)
    device = choose_device(args.device)
    model = sfdiff.load(args.checkpoint, str(device))
    real = list(data.read_stories([args.valid]))
    judge = functools.cache(lambda: Judge(device))

    def corpus() -> data.Corpus:
        return data.prepare([args.data], model.config.keyword_tags, model.vocabulary.tags)

    def gpts() -> dict[str, gpt.GPT]:
        args.runs.mkdir(exist_ok=True)
        paths = {name: args.runs / f"{name}.pt" for name in gpt.SHAPES}
        for name, path in paths.items():
            if not path.exists():
                gpt.fit(name, corpus(), args.minutes * gpt.TIME_SHARES[name], device, path)
        return {name: gpt.load(name, path, device) for name, path in paths.items()}

    def variants() -> dict[str, sfdiff.SFDiff]:
        for name, flags in VARIANTS.items():
            out = args.runs / name
            resume = ["--resume"] if (out / "resume.pt").exists() else []
            common = ["--data", args.data, "--out", out, "--minutes", args.short, "--preset", "cpu"]
            command = [sys.executable, train.__file__, *common, "--device", device, *flags, *resume]
            subprocess.run(list(map(str, command)), check=True)
        return {name: sfdiff.load(args.runs / name, str(device)) for name in VARIANTS}

    def hardware() -> report.Table:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        name = gpu or f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
        return [{"Device": name, "Threads": torch.get_num_threads(), "torch": torch.__version__}]

    tables: dict[str, Callable[[], report.Table]] = {
        "quality": lambda: experiments.headline(judge(), model, gpts(), real, [args.data]),
        "meaning": lambda: experiments.meaning(judge(), model, real),
        "schedules": lambda: experiments.schedules(judge(), model),
        "sampler": lambda: experiments.sampler(judge(), model, real),
        "bundled": lambda: experiments.bundled(judge(), device),
        "corruption": lambda: experiments.corruption(judge(), model, real),
        "paper": lambda: experiments.paper(judge(), variants()),
        "patterns": lambda: experiments.patterns(judge(), model, real),
        "hardware": hardware,
        "latency": lambda: speed.latency(model, gpts()),
        "length": lambda: speed.against_length(model, gpts()),
        "schedule-speed": lambda: speed.schedules(model),
        "memory": lambda: speed.memory(args.checkpoint, args.runs, device),
        "transformers": lambda: speed.against_transformers(gpts()["gpt"]),
        "training": lambda: speed.training(model, corpus(), device),
        "scale": lambda: scale.measure(args.data),
    }
    if device.type == "cuda":
        rng = torch.cuda.default_generators[torch.cuda.current_device()]
        tables["graphs"] = lambda: graphs.latency(model, gpts(), rng)
    if unknown := set(args.only or []) - set(tables):
        raise ValueError(f"no table {', '.join(unknown)}; choose among {', '.join(tables)}")
    for name in tables if args.only is None else args.only:
        report.record(name, tables[name]())
    if not args.only:
        from bench import animation, plots  # only these need matplotlib

        report.update_docs()
        plots.draw(report.read(), model)
        matched = {row["Model"]: row["Temperature"] for row in report.read()["quality"]}
        animation.draw(model, gpts()["gpt"], float(matched["gpt"]))


if __name__ == "__main__":
    with one_line_errors(memory_hint="use --device cpu"):
        main()
