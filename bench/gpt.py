"""The baseline: a GPT made of SF-Diff's own layers, vocabulary, optimiser and KV cache."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import corpus
import data
import sfdiff
import train
from sfdiff import BEGIN, END, PAD, UNK, Cache, Config

# (width, layers). The first has SF-Diff's size.
SHAPES = {"gpt": (256, 6), "small-gpt": (128, 3), "tiny-gpt": (64, 2)}


class GPT(nn.Module):
    frequency: Tensor  # (V,) for sfdiff.contrast

    def __init__(self, width: int, layers: int, tags: dict[str, str]):
        super().__init__()
        self.config = Config(width=width)
        self.vocabulary = sfdiff.Vocabulary(tags, self.config.keyword_tags)
        self.word_table = nn.Embedding(len(self.vocabulary.words), width)
        self.layers = nn.ModuleList(sfdiff.Layer(self.config) for _ in range(layers))
        self.head = sfdiff.Head(self.config)
        self.linear: Callable[[Tensor, Tensor], Tensor] = F.linear  # see `fused`
        self.register_buffer("frequency", torch.ones(len(self.vocabulary.words)), False)

    def logits(self, words: Tensor, positions: Tensor, mask: Tensor, cache: Cache | None) -> Tensor:
        x, rotation = self.word_table(words), sfdiff.rotary(positions[None], self.config)
        for i, layer in enumerate(self.layers):
            x = layer(x, rotation, mask, cache and cache.layer(i))
        return self.linear(self.head(x), self.word_table.weight)  # (B, T, V)

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(words.shape[1], device=words.device)
        logits = self.logits(words, positions, (positions <= positions[:, None])[None, None], None)
        targets = F.pad(words[:, 1:], (0, 1), value=PAD)
        loss = sfdiff.mean(sfdiff.cross_entropy(logits, targets), targets != PAD)
        return loss, loss.detach()[None]

    @torch.inference_mode()
    def write(
        self, tasks: Sequence[Task], seed: int, temperature: float, compile: bool = False
    ) -> Iterator[list[int]]:
        """Yield each story's next word after every pass, or PAD once it has ended."""
        device, vocabulary = self.word_table.weight.device, self.vocabulary
        rng, cache = torch.Generator().manual_seed(seed), Cache(self, len(tasks))
        banned = torch.zeros(len(vocabulary.words), device=device)
        banned[[PAD, UNK, BEGIN] + [END] * bool(tasks[0].length)] = -math.inf
        forced = [task.forced(vocabulary) for task in tasks]
        logits = sfdiff.compiled(GPT.logits, device.type == "cuda") if compile else GPT.logits
        frequency = self.frequency.float().repeat(len(tasks), 1)
        words, seen = [BEGIN] * len(tasks), torch.arange(2 * data.MAX_WORDS, device=device)
        for position in range(tasks[0].length or data.MAX_WORDS):
            capacity = cache.reserve(position, 1, 256 if compile else 64)
            mask = (seen[: capacity if compile else position + 1] <= position)[None, None, None]
            fed = torch.tensor(words, device=device)[:, None]
            frequency.scatter_add_(1, fed, sfdiff.USE * (fed != PAD))
            scores = logits(self, fed, cache.places, mask, cache)[:, 0] + banned
            if waiting := [i for i, fixed in enumerate(forced) if max(fixed) > position]:
                scores[waiting, END] = -math.inf  # a forced word is still to come
            scores = sfdiff.contrast(scores, frequency, temperature)
            chosen = sfdiff.pick(scores, temperature, rng).tolist()
            for i, fixed in enumerate(forced):
                words[i] = PAD if words[i] in (PAD, END) else fixed.get(position + 1, chosen[i])
            yield list(words)
            if set(words) <= {PAD, END}:
                return

    def tell(
        self, tasks: Sequence[Task], temperature: float, limit: int | None = None
    ) -> list[str]:
        """The tasks' stories, or their first `limit` words."""
        stories = []
        for start in range(0, len(tasks), sfdiff.BATCH):
            batch = tasks[start : start + sfdiff.BATCH]
            with sfdiff.autocast(self.word_table.weight.device, enabled=len(batch) > 1):
                passes = list(itertools.islice(self.write(batch, start, temperature), limit))
            for task, ids in zip(batch, zip(*passes, strict=True), strict=True):
                given, story = task.words(), ["<begin>"]  # printed as SF-Diff's words are
                request = task.request(self.vocabulary)
                for position, i in enumerate(filter(None, ids), 1):
                    word = request.word(i)
                    story.append(given.get(position) or self.vocabulary.recase(word, story))
                stories.append("".join(sfdiff.spell(story)))
        return stories


@dataclass(frozen=True)
class Task:
    prompt: str = ""
    keywords: dict[int, str] = field(default_factory=dict)  # forced, at these positions
    length: int = 0  # write exactly this many words, for timing

    def words(self) -> dict[int, str]:
        return self.keywords | dict(enumerate(sfdiff.tokenize(self.prompt)))

    def request(self, vocabulary: sfdiff.Vocabulary) -> sfdiff.Request:
        """The prompt as SF-Diff reads it, with its stand-ins."""
        return sfdiff.Request(vocabulary, random.Random(0), self.prompt)

    def forced(self, vocabulary: sfdiff.Vocabulary) -> dict[int, int]:
        request = self.request(vocabulary)
        return {position: request.id(word) for position, word in self.words().items()}


def fused(model: GPT) -> GPT:
    """A copy that cannot train. Its matrix products are sums, which torch.compile fuses.

    A GPT's pass has one row, for which a CPU's matrix library is slow. SF-Diff's have dozens.
    """

    def as_sum(x: Tensor, weight: Tensor) -> Tensor:
        return (x.float()[..., None, :] * weight.float()).sum(-1).to(weight.dtype)

    def attend(own: Any, x: Tensor, rotation: Any, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        q = own.query(x).unflatten(2, (own.heads, -1)).transpose(1, 2)  # (B, H, 1, D/H)
        q = sfdiff.rotate(sfdiff.norm(q), rotation).float() / math.sqrt(q.shape[-1])
        scores = (q * k).sum(-1)[:, :, None].masked_fill(~mask, -math.inf)  # (B, H, 1, T)
        return own.out((scores.softmax(-1).mT * v).sum(2).flatten(1)[:, None])

    model = copy.deepcopy(model)
    model.linear = as_sum
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module)["forward"] = functools.partial(as_sum, weight=module.weight)
        elif isinstance(module, sfdiff.Attention):
            vars(module)["forward"] = functools.partial(attend, module)
    return model


class Writer:
    """For timing: a `fused` GPT's pass and its choice of a word, compiled as one step.

    On a GPU the step is one CUDA graph, and the host waits only for the finished story.
    """

    @torch.no_grad()
    def __init__(self, model: GPT, length: int, temperature: float):
        device = model.word_table.weight.device
        self.model, self.temperature, self.cache = model, temperature, Cache(model, 1)
        self.places = torch.arange(self.cache.reserve(0, 1, length + -length % 64), device=device)
        self.words = torch.full((length + 1,), BEGIN, device=device)
        self.chances = torch.zeros(length, device=device)
        self.banned = torch.zeros(len(model.vocabulary.words), device=device)
        self.banned[[PAD, UNK, BEGIN, END]] = -math.inf
        self.frequency = model.frequency.float().clone()

    def step(self) -> None:
        at = self.cache.places  # (1,)
        mask = (self.places <= at)[None, None, None]
        scores = self.model.logits(self.words[at][None], at, mask, self.cache)[0, 0] + self.banned
        self.frequency[self.words[at]] += sfdiff.USE
        scores = sfdiff.contrast(scores, self.frequency, self.temperature)
        total = (scores / self.temperature).softmax(-1).cumsum(-1)  # as in sfdiff.pick
        self.words[at + 1] = (total < (1 - self.chances[at]) * total[-1]).sum()
        at += 1

    @functools.cached_property
    def compiled_step(self) -> Callable[[], None]:
        step = torch.compile(self.step, dynamic=False)
        if not self.words.is_cuda:
            return step
        step()  # compiles, which must not be recorded
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph.replay

    @torch.no_grad()
    def __call__(self, seed: int) -> list[int]:
        step, rng = self.compiled_step, torch.Generator().manual_seed(seed)
        self.chances.copy_(torch.rand(len(self.chances), generator=rng))
        self.cache.places.zero_()
        self.frequency.copy_(self.model.frequency)
        for _ in range(len(self.chances)):
            step()
        return self.words[1:].tolist()


def fit(
    name: str,
    source: corpus.Source,
    tags: dict[str, str],
    steps: int,
    batch: int,
    path: Path,
    device: torch.device,
) -> None:
    """Train as train.py does, and keep the weights with the best validation loss.

    The loss is checked 10 times, and an interrupted run goes on from the last check.
    """
    torch.manual_seed(0)
    model, text = GPT(*SHAPES[name], tags), corpus.prepare(source, tags)
    trainer = train.Trainer(model, device, 0.015, recipe=1)  # no worse than 2 in a long run
    trainer.compile()
    valid = [sfdiff.pad(b).to(device) for b in itertools.islice(text.valid.batches(8, 0), 16)]
    first, best = 0, math.inf
    if (resume := path.with_suffix(".resume")).exists():
        saved = torch.load(resume, map_location="cpu", weights_only=True)
        first, best = saved["clock"]
        model.load_state_dict(saved["weights"])
        trainer.restore(saved["optimizers"], saved["weights"])
    batches = text.train.batches(batch, 0, skip=first)
    for step in range(first + 1, steps + 1):
        trainer.backward(sfdiff.pad(next(batches), multiple=8))
        trainer.update(step - 1, (step - 1) / steps)
        if 10 * step // steps == 10 * (step - 1) // steps:
            continue
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            loss = sum(model(words)[0].item() for words in valid) / len(valid)
        corpus.log(f"{path.stem}, step {step}: validation {loss:.3f}")
        weights = {"tags": text.tags, "weights": model.state_dict()}
        if loss < best:
            best = loss
            corpus.save(weights | {"step": step, "valid": loss}, path.with_suffix(".best"))
        optimizers = [optimizer.state_dict() for optimizer in trainer.optimizers]
        corpus.save(weights | {"clock": (step, best), "optimizers": optimizers}, resume)
    path.with_suffix(".best").replace(path)
    resume.unlink()


def load(name: str, path: Path | str, device: torch.device | str) -> GPT:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    model = GPT(*SHAPES[name], saved["tags"])
    model.load_state_dict(saved["weights"])
    return model.to(device).eval()
