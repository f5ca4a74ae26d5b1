"""Latency, throughput and memory. Models take turns, so that they share the machine's moods."""

from __future__ import annotations

import copy
import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import sfdiff
import train
from bench import stages
from bench.gpt import GPT
from bench.report import Table
from sfdiff import END, Request, SFDiff

STORIES = 100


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


def gpt_words(gpt: GPT, words: int, n: int = 1) -> list[list[int]]:
    return torch.stack(list(gpt.write(n, stages.generator(gpt, 0), 0.7, words))).tolist()


def gpt_ms(gpt: GPT, words: int, n: int = 1) -> float:
    return timed(partial(gpt_words, gpt, words, n))[0]


def race(tell: Callable[[int], tuple[int, int]], rivals: dict[str, Callable[[int], Any]]) -> Table:
    """`tell` maps a seed to SF-Diff's (words, passes). Each rival then writes as many words."""
    ms: dict[str, list[float]] = {name: [] for name in ["SF-Diff", *rivals]}
    passes = copy.deepcopy(ms)
    for seed in range(-3, STORIES):
        took, (words, ours) = timed(partial(tell, seed))
        results = {name: (timed(partial(write, words))[0], words) for name, write in rivals.items()}
        for name, (took_ms, calls) in (results | {"SF-Diff": (took, ours)}).items():
            if seed >= 0:  # the first three warm up
                ms[name].append(took_ms)
                passes[name].append(calls)
    return [
        {
            "Model": name,
            "Passes": round(np.mean(passes[name]), 1),
            "ms": round(np.median(ms[name])),
            "Quartiles": "{:.0f}-{:.0f}".format(*np.percentile(ms[name], [25, 75])),
            "× SF-Diff's ms": round(np.median(np.divide(ms[name], ms["SF-Diff"])), 1),
        }
        for name in ms
    ]


def latency(model: SFDiff, gpts: dict[str, GPT]) -> Table:
    def tell(seed: int) -> tuple[int, int]:
        (story,) = model.generate(seed=seed)
        return words_in(story.text), story.passes

    rows = race(tell, {name: partial(gpt_words, gpt) for name, gpt in gpts.items()})
    rates: dict[str, list[float]] = {row["Model"]: [] for row in rows}
    for seed in range(3):
        took, stories = timed(partial(model.generate, n=32, seed=seed))
        words = sum(words_in(story.text) for story in stories) // 32
        rates["SF-Diff"].append(32000 * words / took)
        for name, gpt in gpts.items():
            rates[name].append(32000 * words / gpt_ms(gpt, words, n=32))
    for row, network in zip(rows, [model, *gpts.values()], strict=True):
        row["Words/s, batch 32"] = round(np.median(rates[row["Model"]]))
        row["Parameters"] = f"{sum(p.numel() for p in network.parameters()) / 1e6:.1f}M"
    return rows


def against_length(model: SFDiff, gpts: dict[str, GPT]) -> Table:
    """SF-Diff is held to a number of slots, and the GPTs to the words that it then wrote."""
    rows = []
    for slots in (18, 40, 80, 120, 155):
        request = Request(model, "", [], "")
        request.banned[slots:] = True
        request.banned[:slots, END], request.banned[slots:, END] = True, False
        runs = []
        for seed in range(5):
            planning, (scaffolds, _) = timed(partial(stages.plan, model, request, 1, seed))
            filling, (text,) = timed(partial(stages.fill, model, scaffolds))
            others = [gpt_ms(gpt, words_in(text)) for gpt in gpts.values()]
            runs.append([words_in(text), planning, filling, planning + filling, *others])
        columns = ["Words", "Scaffolder", "Filler", "SF-Diff", *gpts]
        rows.append(dict(zip(columns, map(round, np.median(runs, 0)), strict=True)))
    return rows


def schedules(model: SFDiff) -> Table:
    """The scaffolder's passes and time with and without its cache, and the whole story's time."""
    rows, request = [], Request(model, "", [], "")
    for steps, lag in stages.SCHEDULES:
        runs = []
        for seed in range(5):
            plan = partial(stages.plan, model, request, 1, seed, steps, lag)
            cached, (scaffolds, passes) = timed(plan)
            uncached, _ = timed(partial(plan, use_cache=False))
            filling, _ = timed(partial(stages.fill, model, scaffolds))
            runs.append([passes, cached, uncached, cached + filling])
        columns = ["Passes", "ms, cached", "ms, uncached", "ms, story"]
        medians = dict(zip(columns, map(round, np.median(runs, 0)), strict=True))
        rows.append({"Steps": steps, "Lag": lag} | medians)
    return rows


def memory(checkpoint: Path, runs: Path, device: torch.device) -> Table:
    """The peak resident memory of a new Linux process that tells one story, or 32."""
    tell = {"SF-Diff": f"sfdiff.load({str(checkpoint)!r}, '{device}').generate(n=N, seed=0)"}
    for name in ("gpt", "small-gpt"):
        tell[name] = f"gpt.load('{name}', {str(runs / name) + '.pt'!r}, '{device}').tell(N, 0, 0.7)"

    def peak(code: str, n: int) -> int:
        script = f"import sfdiff; from bench import gpt; N = {n}; {code}"
        script += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        return int(subprocess.check_output([sys.executable, "-c", script])) // 1024

    return [
        {"Model": name, "MB, 1 story": peak(code, 1), "MB, 32 stories": peak(code, 32)}
        for name, code in tell.items()
    ]


def against_transformers(gpt: GPT) -> Table:
    """Is the baseline a fair one? It must not be slower than a standard GPT of its shape."""
    from transformers import GPT2Config, GPT2LMHeadModel

    words, device = 200, gpt.word_table.weight.device
    shape = {"n_embd": gpt.config.width, "n_layer": len(gpt.layers), "n_head": gpt.config.heads}
    special = {"bos_token_id": sfdiff.BEGIN, "eos_token_id": END, "pad_token_id": sfdiff.PAD}
    config = GPT2Config(vocab_size=len(gpt.vocabulary.words), **shape, **special)
    theirs = GPT2LMHeadModel(config).to(device).eval()
    begin = torch.tensor([[sfdiff.BEGIN]], device=device)
    options = {"min_new_tokens": words, "max_new_tokens": words, "do_sample": True, "top_k": 0}
    generate = partial(theirs.generate, begin, attention_mask=torch.ones_like(begin), **options)
    ours_ms, theirs_ms = np.median([(gpt_ms(gpt, words), timed(generate)[0]) for _ in range(5)], 0)
    return [{"Words": words, "gpt, ms": round(ours_ms), "transformers, ms": round(theirs_ms)}]


def training(model: SFDiff, corpus: data.Corpus, device: torch.device) -> Table:
    chosen = list(itertools.islice(data.batch_order(corpus.train, 16, seed=0), 20))
    batches = [data.make_batch(stories, model.vocabulary, model.config, [0]) for stories in chosen]
    words, rows = sum(len(story) for stories in chosen for story in stories), []
    for compiled in (False, True):
        trainer = train.Trainer(copy.deepcopy(model), device, compiled)
        warm_up = [timed(partial(trainer.step, batch, 0, 0))[0] for batch in batches]
        ms = sum(timed(partial(trainer.step, batch, 0, 0))[0] for batch in batches)
        mode = "compiled" if trainer.compiled else "eager"
        rate, first = round(1000 * words / ms), round(warm_up[0] / 1000)
        rows.append({"Training": mode, "Words/s": rate, "First step, s": first})
    return rows
