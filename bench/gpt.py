"""The baseline: a GPT made of SF-Diff's own layers, vocabulary, optimiser and KV cache."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import data
import sfdiff
import train
from bench.stages import generator
from sfdiff import BEGIN, END, PAD, UNK, Cache, Config

SHAPES = {"gpt": (256, 6), "small-gpt": (192, 4)}  # (width, layers): SF-Diff's size, the filler's
TIME_SHARES = {"gpt": 1, "small-gpt": 0.5}  # of --minutes, as the filler has half of SF-Diff's


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, tags: dict[str, str]):
        super().__init__()
        self.config = Config(width=width)
        self.vocabulary = sfdiff.Vocabulary(tags, self.config.keyword_tags)
        self.word_table = nn.Embedding(len(self.vocabulary.words), width)
        self.layers = nn.ModuleList(sfdiff.Layer(self.config) for _ in range(layers))
        self.head = sfdiff.Head(self.config)

    def logits(self, words: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """(B, T, V). With caches, `words` is the one word that follows what they hold."""
        positions = torch.arange(words.shape[1], device=words.device)
        mask = None if caches else (positions <= positions[:, None])[None, None]
        rotation = sfdiff.rotary(positions[None] + (caches[0].length if caches else 0), self.config)
        x = self.word_table(words)
        for layer, cache in itertools.zip_longest(self.layers, caches or []):
            x = layer(x, rotation, mask, cache)
        return self.head(x) @ self.word_table.weight.T

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor]:
        loss = sfdiff.cross_entropy(self.logits(words[:, :-1]), words[:, 1:])
        return loss, loss.detach()[None]

    @torch.inference_mode()
    def write(
        self, n: int, rng: torch.Generator, temperature: float, length: int = 0
    ) -> Iterator[Tensor]:
        """Yield the (B,) next words after each pass: until all have ended, or exactly `length`."""
        device = rng.device
        caches = [Cache() for _ in self.layers]
        word = torch.full((n,), BEGIN, device=device)
        ended = word == END
        banned = torch.zeros(len(self.vocabulary.words), device=device)
        for i in [PAD, UNK, BEGIN] + [END] * bool(length):
            banned[i].fill_(-torch.inf)  # a CUDA graph cannot record indexing by a list
        for _ in range(length or data.MAX_WORDS):
            word = sfdiff.pick(self.logits(word[:, None], caches)[:, 0] + banned, temperature, rng)
            yield word
            ended |= word == END
            if not length and ended.all():
                return

    def tell(self, n: int, seed: int, temperature: float, limit: int | None = None) -> list[str]:
        """`n` stories, or the first `limit` words of the same stories."""
        stories = []
        for start in range(0, n, sfdiff.BATCH):
            rng = generator(self, 1000 * seed + start)
            words = itertools.islice(
                self.write(min(sfdiff.BATCH, n - start), rng, temperature), limit
            )
            for ids in torch.stack(list(words), 1).tolist():
                story = [self.vocabulary.words[i] for i in itertools.takewhile(END.__ne__, ids)]
                stories.append("".join(sfdiff.spell(story)))
        return stories


def fit(name: str, corpus: data.Corpus, minutes: float, device: torch.device, path: Path) -> None:
    """Train as train.py does, and keep the weights with the best validation loss.

    The loss is checked 20 times, and an interrupted run goes on from the last check.
    """
    torch.manual_seed(0)
    model, budget = GPT(*SHAPES[name], corpus.tags), 60 * minutes
    trainer = train.Trainer(model, device, compiled=budget >= train.COMPILE_SECONDS)
    valid = [sfdiff.pad(b) for b in itertools.islice(data.batch_order(corpus.valid, 16, 0), 12)]
    parts: list[nn.Module | torch.optim.Optimizer] = [model, *trainer.optimizers]
    first, seconds, best = 0, 0.0, torch.inf
    resume = path.with_suffix(".resume")
    if resume.exists():
        saved = torch.load(resume, map_location=device, weights_only=True)
        first, seconds, best = saved["clock"]
        for part, state in zip(parts, saved["states"], strict=True):
            part.load_state_dict(state)
    batches = data.batch_order(corpus.train, train.PRESETS["cpu"].batch, 0, skip=first)
    step = first
    for check in range(int(20 * seconds / budget) + 1, 21):
        while seconds < budget * check / 20:
            started = time.perf_counter()
            trainer.step(data.pad_words(next(batches)), step, seconds / budget)
            seconds += (time.perf_counter() - started) * (step > first)  # not the compiling
            step += 1
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            loss = sum(model(batch.to(device))[0].item() for batch in valid) / len(valid)
        data.log(f"{name}, step {step}, {seconds / 60:.1f} minutes: validation {loss:.3f}")
        if loss < best:
            best = loss
            about = {"minutes": minutes, "best_step": step, "valid": loss}
            saved = {"tags": corpus.tags, "weights": model.state_dict()} | about
            train.save(saved, path.with_suffix(".best"))
        states = [part.state_dict() for part in parts]
        train.save({"clock": (step, seconds, best), "states": states}, resume)
    path.with_suffix(".best").replace(path)
    resume.unlink()


def load(name: str, path: Path | str, device: torch.device | str) -> GPT:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    model = GPT(*SHAPES[name], saved["tags"])
    model.load_state_dict(saved["weights"])
    return model.to(device).eval()
