"""Batch-1 latency on a GPU, with every pass of every model replayed from a CUDA graph.

A graph is a recording of kernel launches. A recorded pass must have the same shapes for every
story, and must not wait for the GPU. Between passes, the host only decides when to stop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import data
from bench import speed
from bench.gpt import GPT
from bench.report import Table
from sfdiff import (
    BLANK,
    END,
    LAG,
    MAX_SENTENCE,
    MAX_SLOTS,
    PAD,
    SENTENCE_ENDS,
    STEPS,
    STRIDE,
    TEMPERATURE,
    Cache,
    Filler,
    Request,
    SFDiff,
    ends_sentence,
    pad,
)

SLOTS, SENTENCES = MAX_SLOTS + 3, 64  # the fixed shapes of a story


class Recording:
    """The passes of a generator, a graph each. They share memory, so they replay only in order."""

    def __init__(self, start: Callable[[], Iterator[Any]]):
        self.start, self.passes = start, []  # `start` keeps the input tensors alive
        count = sum(1 for _ in start())  # also warms up
        generator, pool = start(), torch.cuda.graph_pool_handle()
        for _ in range(count):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                self.passes.append((graph, next(generator)))

    def __iter__(self) -> Iterator[Any]:
        for graph, output in self.passes:
            graph.replay()
            yield output


@torch.inference_mode()
def write(
    filler: Filler, scaffold: Tensor, temperature: float, rng: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """`Filler.write` in fixed shapes: yields the (2, S) words written, and whether any goes on."""
    memory, caches = filler.read(scaffold), [Cache() for _ in filler.layers]
    starts = ends_sentence(scaffold) & (scaffold != END)  # (1, K)
    slots = (~starts).int().argsort(stable=True)[:, :SENTENCES]  # (1, S) the starts, then others
    word, cursor = (
        scaffold.where(starts, PAD).gather(1, slots),
        (slots + 1) * starts.gather(1, slots),
    )
    position, seen = STRIDE * torch.ones_like(slots).cumsum(1), starts[:, :0]
    for _ in range(MAX_SENTENCE):
        state, written = torch.stack([word, cursor, position]), []
        choices, seen = filler.step(state, seen, memory, caches, temperature, rng)
        for choice in choices.unbind(2):  # as Sentence.append, with PAD for a closed sentence
            keyword, writes = scaffold.gather(1, cursor), (word != PAD) & (choice != PAD)
            takes = writes & ((choice == BLANK) | (keyword == END))
            written.append(keyword.where(takes, choice * writes))
            word = written[-1].where(writes, word).masked_fill(takes & ends_sentence(keyword), PAD)
            cursor, position = cursor + takes, position + writes
        yield torch.cat(written), word.any()


class RecordedSFDiff:
    def __init__(self, model: SFDiff, rng: torch.Generator, temperature: float = TEMPERATURE):
        self.block, self.request = model.config.block, Request(model, "", [], "")
        self.scaffold = pad([self.request.finish(self.request.prompt_ids)], SLOTS).to(rng.device)
        denoise = partial(model.scaffolder.denoise, self.request, 1, STEPS, LAG, rng)
        self.planning = Recording(partial(denoise, until_end=False))
        self.writing = Recording(partial(write, model.filler, self.scaffold, temperature, rng))

    def tell(self) -> tuple[list[int], int]:
        """The ids of a story after <begin>, and its passes."""
        passes, written = 0, []
        for guess, _ in self.planning:
            passes += 1
            done = (passes - STEPS) // LAG + 1  # blocks
            if done > 0 and END in (planned := guess[0, : done * self.block].tolist()):
                break
        scaffold = self.request.finish(planned)
        if sum(word in SENTENCE_ENDS for word in scaffold[:-1]) > SENTENCES:
            raise ValueError(f"a recorded story may have {SENTENCES} sentences")
        self.scaffold.copy_(pad([scaffold], SLOTS))
        for words, goes_on in self.writing:
            written.append(words)
            if not goes_on:
                break
        story = [word for word in torch.cat(written).T.flatten().tolist() if word != PAD]
        return story, passes + len(written)


def latency(model: SFDiff, gpts: dict[str, GPT], rng: torch.Generator) -> Table:
    """`rng` is the device's default generator, which draws afresh at every replay."""
    ours = RecordedSFDiff(model, rng)

    def tell(_: int) -> tuple[int, int]:
        story, passes = ours.tell()
        return len(story), passes

    def replay(recording: Recording, words: int) -> list[int]:
        return torch.cat(list(itertools.islice(recording, words))).tolist()

    recordings = {
        name: Recording(partial(gpt.write, 1, rng, 0.7, 2 * data.MAX_WORDS))
        for name, gpt in gpts.items()
    }
    rng.manual_seed(0)
    return speed.race(tell, {n: partial(replay, r) for n, r in recordings.items()})
