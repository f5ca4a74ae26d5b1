"""Train what is missing, measure, and rewrite the tables and pictures of the docs."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import corpus
import sfdiff
from bench import experiments, gpt, report, scale, speed

OF_THE_DEVICE = ("hardware", "latency", "schedule-speed", "memory", "training")  # kept apart


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, help="the checkpoint's training stories")
    add("--valid", type=Path, required=True, help="at least 224 other real stories")
    add("--checkpoint", type=Path, default=sfdiff.BUNDLED, help="of the bundled model's size")
    add("--steps", type=int, default=10800, help="to train each GPT")
    add("--batch", type=int, default=16, help="stories in each of those steps")
    add("--runs", type=Path, default=Path("runs"), help="where trained models are kept")
    add("--only", nargs="*", metavar="TABLE", help="measure only these; none: redraw the docs")
    add("--device")
    return parser.parse_args()


def apart(job: Callable[..., Any], *arguments: Any) -> Any:
    """Train as train.py does, in a new process that holds no other model."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_flush_denormal, (True,)) as pool:
        return pool.submit(job, *arguments).result()


def verse(model: sfdiff.SFDiff) -> report.Table:
    """Couplets are checked from their text, by the dictionary that limited their blanks."""
    from examples.verse import Poet, rhyme, syllables

    poet, rows = Poet(model), []
    for length in (8, 10):
        couplets = [poet.couplet(length, seed) for seed in range(25)]
        scans = sum(all(syllables(line, poet.sounds) == length for line in c) for c in couplets)
        ends = [{rhyme(line.split()[-1][:-1], poet.sounds) for line in c} for c in couplets]
        rhymes = sum(len(sounds) == 1 for sounds in ends)
        rows.append({"Syllables": length, "Couplets": 25, "Scan": scans, "Rhyme": rhymes})
    return rows


def main() -> None:
    args = parse()
    torch.set_flush_denormal(True)
    device, source = sfdiff.choose_device(args.device), corpus.Source(args.data)
    model = sfdiff.load(args.checkpoint, str(device))

    def trained(name: str) -> Path:
        """A GPT's file. It takes hours to train, so that waits until a table asks for it."""
        path, tags = args.runs / f"{name}.pt", model.vocabulary.tags
        if not path.exists():
            args.runs.mkdir(exist_ok=True)
            apart(gpt.fit, name, source, tags, args.steps, args.batch, path, device)
        return path

    @functools.cache
    def baseline(name: str) -> gpt.GPT:
        network = gpt.load(name, trained(name), device)
        network.frequency = sfdiff.frequencies(model)  # they have the same words and text
        return network

    real = list(corpus.read_stories(corpus.Source([args.valid])))
    bench = experiments.Bench(model, baseline, real, device)

    def baselines() -> report.Table:
        saved = {name: torch.load(trained(name), "cpu", weights_only=True) for name in gpt.SHAPES}
        return [
            {"Model": name, "Width, layers": "{}, {}".format(*gpt.SHAPES[name])}
            | {"Steps": s["step"], "Validation loss": round(s["valid"], 2)}
            for name, s in saved.items()
        ]

    def hardware() -> report.Table:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        name = gpu or f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
        return [{"Device": name, "Threads": torch.get_num_threads(), "torch": torch.__version__}]

    tables: dict[str, Callable[[], report.Table]] = {
        "quality": bench.headline,
        "typed": bench.typed,
        "sampler": bench.sampler,
        "lengths": bench.lengths,
        "schedules": bench.schedules,
        "planners": bench.planners,
        "patterns": bench.patterns,
        "style": bench.style,
        "keywords": bench.keywords,
        "endings": bench.endings,
        "verse": lambda: verse(model),
        "baselines": baselines,
        "hardware": hardware,
        "latency": lambda: speed.latency(
            model, {name: baseline(name) for name in gpt.SHAPES}, bench.prompts
        ),
        "schedule-speed": lambda: speed.schedules(model, bench.prompts[: experiments.EXPERIMENT]),
        "memory": lambda: speed.memory(args.checkpoint, trained("gpt"), device),
        "training": lambda: apart(speed.training, args.data[0], device),
        "scale": lambda: scale.measure(args.data[0]),
    }
    if unknown := set(args.only or []) - set(tables):
        raise ValueError(f"no table {', '.join(unknown)}; choose among {', '.join(tables)}")
    for name in tables if args.only is None else args.only:
        is_gpus_own = device.type == "cuda" and name in OF_THE_DEVICE
        report.record(f"gpu-{name}" if is_gpus_own else name, tables[name]())
    if not args.only:
        from bench import plots  # only this needs matplotlib

        report.update_docs()
        plots.draw(report.read(), model)


if __name__ == "__main__":
    with corpus.one_line_errors(memory_hint="use --device cpu"):
        main()
