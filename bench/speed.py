"""Latency, throughput and memory. Models take turns, so that they share the machine's moods."""

from __future__ import annotations

import copy
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import data
import sfdiff
import train
from bench.experiments import SCHEDULES
from bench.gpt import GPT, SHAPES, Task
from bench.report import Table
from sfdiff import SFDiff

STORIES = 15


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """(Milliseconds, result)."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    result = work()
    wait()
    return 1000 * (time.perf_counter() - started), result


def words_in(text: str) -> int:
    """Words as the models count them, with the end marker: the passes that a GPT needs."""
    return len(sfdiff.tokenize(text))


def race(runners: dict[Any, Callable[[int], Any]], rounds: int) -> dict[Any, float]:
    """Each runner's median milliseconds. Round i is run twice, and the first time warms up."""
    ms: dict[Any, list[float]] = {name: [] for name in runners}
    for i, (name, runner) in itertools.product(range(rounds), runners.items()):
        runner(i)
        ms[name].append(timed(partial(runner, i))[0])
    return {name: statistics.median(times) for name, times in ms.items()}


def gpt_words(gpt: GPT, words: int, compile: bool, seed: int) -> list[list[int]]:
    return list(gpt.write([Task(length=words)], seed, 0.7, compile))


def on_all_cores(runner: Callable[[int], Any], i: int) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count() or 1)
    runner(i)
    torch.set_num_threads(before)


def latency(model: SFDiff, gpts: dict[str, GPT], prompts: Sequence[str]) -> Table:
    """Every model in every form. A GPT writes as many words as SF-Diff's median story adds."""

    def tell(compile: bool, i: int) -> sfdiff.Story:
        return model.generate(prompts[i], seed=i, compile=compile)[0]

    def tell_batch(seed: int) -> list[sfdiff.Story]:
        return model.generate(n=32, seed=seed)

    def gpt_batch(gpt: GPT, words: int, _: int) -> list[str]:
        return gpt.tell([Task(length=words)] * 32, 0.7)

    torch._dynamo.config.cache_size_limit = 64  # past the limit, a model would run eagerly
    stories = [tell(False, i) for i in range(STORIES)]
    added = [words_in(s.text) - words_in(p) + 1 for s, p in zip(stories, prompts, strict=False)]
    words = round(statistics.median(added))
    runners: dict[Any, Callable[[int], Any]] = {
        ("SF-Diff", "eager"): partial(tell, False),
        ("SF-Diff", "compiled"): partial(tell, True),
    }
    for name, gpt in gpts.items():
        runners[name, "eager"] = partial(gpt_words, gpt, words, False)
        runners[name, "compiled"] = partial(gpt_words, gpt, words, True)
        if sfdiff.precision(gpt.word_table.weight.device) == torch.bfloat16:
            half = copy.deepcopy(gpt).bfloat16()
            runners[name, "compiled, bfloat16"] = partial(gpt_words, half, words, True)
    if model.device.type == "cpu":
        for name in ("SF-Diff", *gpts):
            runners[name, "eager, all cores"] = partial(on_all_cores, runners[name, "eager"])
    ms, rows = race(runners, STORIES), []

    for name, network in {"SF-Diff": model, **gpts}.items():
        if isinstance(network, GPT):
            passes, written = words, 32 * words
            batch: Callable[[int], Any] = partial(gpt_batch, network, words)
        else:
            passes = round(statistics.median(story.passes for story in stories))
            written = sum(words_in(story.text) for story in tell_batch(0))
            batch = tell_batch
        took = race({name: batch}, 1)[name]
        forms = {form: time for (owner, form), time in ms.items() if owner == name}
        fastest = min(forms, key=forms.__getitem__)
        rows.append(
            {
                "Model": name,
                "Parameters": f"{sum(p.numel() for p in network.parameters()) / 1e6:.1f}M",
                "Passes": passes,
                "ms, eager": round(forms["eager"]),
                "ms, compiled": round(forms["compiled"]),
                "ms, fastest": round(forms[fastest]),
                "Fastest form": fastest,
                "Words/s, batch 32": round(1000 * written / took),
            }
        )
    return rows


def schedules(model: SFDiff, prompts: Sequence[str]) -> Table:
    def tell(schedule: tuple[int, int, int], i: int) -> sfdiff.Story:
        steps, lag, buffer = schedule
        return model.generate(prompts[i], seed=i, steps=steps, lag=lag, buffer=buffer)[0]

    ms = race({schedule: partial(tell, schedule) for schedule in SCHEDULES}, 9)
    return [
        {
            "Passes": statistics.median(tell(schedule, i).passes for i in range(9)),
            "ms": round(time),
        }
        for schedule, time in ms.items()
    ]


def memory(checkpoint: Path, runs: Path, device: torch.device) -> Table:
    """The peak resident memory of a new Linux process that tells one story, or 32."""
    name = next(iter(SHAPES))
    baseline = f"gpt.load('{name}', {str(runs / name) + '.pt'!r}, '{device}')"
    tell = {
        "SF-Diff": f"sfdiff.load({str(checkpoint)!r}, '{device}').generate(n=N, seed=0)",
        name: f"from bench import gpt; {baseline}.tell([gpt.Task()] * N, 0.7)",
    }

    def peak(code: str, n: int) -> int:
        script = f"import sfdiff; N = {n}; {code}"
        script += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        return int(subprocess.check_output([sys.executable, "-c", script])) // 1024

    return [
        {"Model": name, "MB, 1 story": peak(code, 1), "MB, 32 stories": peak(code, 32)}
        for name, code in tell.items()
    ]


def training(path: Path, device: torch.device) -> Table:
    """The device's own preset, with the making of its batches, one of which is the longest."""
    preset = train.PRESETS["gpu" if device.type == "cuda" else "cpu"]
    model, text = train.build(replace(preset, data=(str(path),)), {}, Path())
    chosen = list(itertools.islice(text.train.batches(preset.batch, seed=0), 30))
    longest = next(
        i
        for i in data.batch_order(text.train.lengths, preset.batch, 0)
        if text.train.lengths[i].max() == text.train.lengths.max()
    )
    chosen.append([text.train[i] for i in longest])
    words = sum(len(story) for stories in chosen for story in stories)
    trainer, rows = train.Trainer(model, device, 0), []

    def steps(_: int) -> None:
        for stories in chosen:
            trainer.backward(data.make_batch(stories, model.vocabulary, model.config, [0]))
            trainer.update(0, 0)

    for mode in ("eager", "compiled"):
        if mode == "compiled":
            trainer.compile()
        ms = race({mode: steps}, 1)[mode]
        rows.append({"Training": mode, "Words/s": round(1000 * words / ms)})
        if device.type == "cuda":
            rows[-1]["Peak MB on the GPU"] = torch.cuda.max_memory_reserved(device) >> 20
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
    return rows
