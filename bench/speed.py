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
from unittest.mock import patch

import torch
import torch._inductor.config as inductor
from torch.nn.attention import SDPBackend, sdpa_kernel

import data
import sfdiff
import train
from bench.experiments import SCHEDULES
from bench.gpt import GPT, Task, Writer, fused
from bench.report import Table
from sfdiff import SFDiff

STORIES = 15
Runner = Callable[[int], Any]  # does round i's work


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


def race(runners: dict[Any, Runner], rounds: int) -> dict[Any, float]:
    """Each runner's median milliseconds. Round i is run twice, and the first time warms up."""
    ms: dict[Any, list[float]] = {name: [] for name in runners}
    for i, (name, runner) in itertools.product(range(rounds), runners.items()):
        runner(i)
        ms[name].append(timed(partial(runner, i))[0])
    return {name: statistics.median(times) for name, times in ms.items()}


def gpt_words(gpt: GPT, words: int, compile: bool, seed: int) -> list[list[int]]:
    return list(gpt.write([Task(length=words)], seed, 0.7, compile))


def on_all_cores(runner: Runner, i: int) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count() or 1)
    runner(i)
    torch.set_num_threads(before)


def in_float32(runner: Runner, i: int) -> Any:
    with patch.object(sfdiff, "precision", return_value=torch.float32):
        return runner(i)


def in_bfloat16(runner: Runner, i: int) -> Any:
    """As `generate` computes a batch. Left alone, it keeps a single story in float32."""
    autocast = sfdiff.autocast
    with patch.object(sfdiff, "autocast", lambda device, enabled: autocast(device)):
        return runner(i)


def with_plain_attention(runner: Runner, i: int) -> Any:
    """Matrix products and a softmax, which can beat torch's fused kernel in bfloat16."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    with sdpa_kernel(SDPBackend.MATH):
        return runner(i)


def by_columns(gpt: GPT) -> GPT:
    """A copy whose matrices are stored by columns, which speeds a CPU's product with one row."""
    gpt = copy.deepcopy(gpt)
    for matrix in gpt.parameters():
        matrix.data = matrix.data.T.contiguous().T
    return gpt


def gpt_forms(gpt: GPT, words: int) -> dict[str, Runner]:
    forms: dict[str, Runner] = {
        "eager": partial(gpt_words, by_columns(gpt), words, False),
        "compiled": partial(gpt_words, gpt, words, True),
        "fused": Writer(fused(gpt), words, 0.7),
    }
    if sfdiff.precision(gpt.word_table.weight.device) == torch.bfloat16:
        forms["fused, bfloat16"] = Writer(fused(gpt).bfloat16(), words, 0.7)
    return forms


def throughput(model: SFDiff, gpts: dict[str, GPT], words: int) -> dict[str, float]:
    """Each model's words a second at batch 32, eager, in the best of three forms."""

    def tell(_: int) -> int:
        return sum(words_in(story.text) for story in model.generate(n=32, seed=0))

    def gpt_tell(gpt: GPT, _: int) -> int:
        return words * len(gpt.tell([Task(length=words)] * 32, 0.7))

    def forms(half: Runner, full: Runner) -> list[Runner]:
        return [half, partial(with_plain_attention, half), partial(in_float32, full)]

    tried = {"SF-Diff": forms(tell, tell)}
    for name, gpt in gpts.items():  # a GPT runs faster with its weights cast beforehand
        cast = copy.deepcopy(gpt).to(sfdiff.precision(model.device))
        tried[name] = forms(partial(gpt_tell, cast), partial(gpt_tell, gpt))
    runners = {(name, i): form for name in tried for i, form in enumerate(tried[name])}
    best: dict[str, float] = {}
    for (name, i), ms in race(runners, 3).items():
        best[name] = max(best.get(name, 0), 1000 * runners[name, i](0) / ms)
    return best


def latency(model: SFDiff, gpts: dict[str, GPT], prompts: Sequence[str]) -> Table:
    """Every model in every form. A GPT writes as many words as SF-Diff's median story adds."""

    def tell(compile: bool, i: int) -> sfdiff.Story:
        return model.generate(prompts[i], seed=i, compile=compile)[0]

    stories, on_cpu = [tell(False, i) for i in range(STORIES)], model.device.type == "cpu"
    added = [words_in(s.text) - words_in(p) + 1 for s, p in zip(stories, prompts, strict=False)]
    words = round(statistics.median(added))
    ours: dict[str, Runner] = {"eager": partial(tell, False), "compiled": partial(tell, True)}
    if sfdiff.precision(model.device) == torch.bfloat16:
        ours["eager, bfloat16"] = partial(in_bfloat16, ours["eager"])
    forms = {"SF-Diff": ours} | {name: gpt_forms(gpt, words) for name, gpt in gpts.items()}
    runners: dict[Any, Runner] = {}
    for name in forms:
        for form, runner in forms[name].items():
            runners[name, form] = runner
            if on_cpu and ("eager" in form or "fused" in form):
                runners[name, f"{form}, all cores"] = partial(on_all_cores, runner)

    torch._dynamo.config.cache_size_limit = 64  # past the limit, a model would run eagerly
    with inductor.patch(cpp_wrapper=on_cpu):  # C++ calls the compiled kernels, and not Python
        ms = race(runners, STORIES)
    for (name, form), took in ms.items():
        print(f"{name}, {form}: {took:.0f} ms")

    rows, rates = [], throughput(model, gpts, words)
    passes = round(statistics.median(story.passes for story in stories))
    for name, network in {"SF-Diff": model, **gpts}.items():
        fastest = min((form for owner, form in ms if owner == name), key=lambda f: ms[name, f])
        rows.append(
            {
                "Model": name,
                "Parameters": f"{sum(p.numel() for p in network.parameters()) / 1e6:.1f}M",
                "Passes": words if name in gpts else passes,
                "ms, eager": round(ms[name, "eager"]),
                "ms, compiled": round(ms[name, "compiled"]),
                "ms, fastest": round(ms[name, fastest]),
                "Fastest form": fastest,
                "Words/s, batch 32": round(rates[name]),
            }
        )
    return rows


def schedules(model: SFDiff, prompts: Sequence[str]) -> Table:
    def tell(schedule: tuple[int, int, int], i: int) -> sfdiff.Story:
        steps, lag, buffer = schedule
        return model.generate(prompts[i], seed=i, steps=steps, lag=lag, buffer=buffer)[0]

    rows = []
    for schedule, ms in race({s: partial(tell, s) for s in SCHEDULES}, len(prompts)).items():
        passes = statistics.median(tell(schedule, i).passes for i in range(len(prompts)))
        rows.append({"Passes": round(passes), "ms": round(ms)})
    return rows


def memory(checkpoint: Path, gpt_path: Path, device: torch.device) -> Table:
    """The peak resident memory of a new Linux process that tells one story, or many."""
    baseline = f"gpt.load('gpt', {str(gpt_path)!r}, '{device}')"
    tell = {
        "SF-Diff": f"sfdiff.load({str(checkpoint)!r}, '{device}').generate(n=N, seed=0)",
        "gpt": f"from bench import gpt; {baseline}.tell([gpt.Task()] * N, 0.7)",
    }

    def peak(code: str, n: int) -> int:
        script = f"import sfdiff; N = {n}; {code}"
        script += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        return int(subprocess.check_output([sys.executable, "-c", script])) // 1024

    return [
        {"Model": name} | {f"MB, n={n}": peak(code, n) for n in (1, 32, sfdiff.MAX_STORIES)}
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
    softmaxes = {"sampled": data.listing_chances(text.train.ids, model.vocabulary), "whole": None}

    def steps(chances: torch.Tensor | None, _: int) -> None:
        for stories in chosen:
            trainer.backward(data.make_batch(stories, model.vocabulary, model.config, [0], chances))
            trainer.update(0, 0)

    for mode in ("eager", "compiled"):
        if mode == "compiled":
            trainer.compile()
        for softmax, chances in softmaxes.items():
            ms = race({mode: partial(steps, chances)}, 1)[mode]
            rows.append({"Training": mode, "Softmax": softmax, "Words/s": round(1000 * words / ms)})
            if device.type == "cuda":
                rows[-1]["Peak MB on the GPU"] = torch.cuda.max_memory_reserved(device) >> 20
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
    return rows
