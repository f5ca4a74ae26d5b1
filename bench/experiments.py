"""Quality: SF-Diff against the GPTs, against changed versions of itself, and when it is steered."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch

import sfdiff
from bench import quality, typed
from bench.gpt import GPT, SHAPES, Task
from bench.quality import Judge
from bench.report import Table
from sfdiff import SFDiff

HEADLINE, EXPERIMENT = 224, 64  # stories in a row of a table
SCHEDULES = [(4, 1, 4), (6, 0, 16), (6, 1, 6), (6, 1, 3), (6, 6, 1), (12, 1, 12)]
STYLES = [
    "The dog ran. He saw a cat. They were happy.",
    "After a long and tiring day, when the old farmer finally walked home, he slowly opened the "
    "heavy door and smiled at his hungry cat.",
]


def tell(model: SFDiff, asks: Sequence[dict[str, Any]], **sampler: Any) -> list[str]:
    """One story for each set of arguments, as a user gets it."""
    return [model.generate(**ask, **sampler, seed=i)[0].text for i, ask in enumerate(asks)]


def columns(row: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: row[name] for name in names}


def matched_temperature(gpt: GPT, tasks: Sequence[Task], across: float) -> float:
    """Bisect for the temperature at which the GPT's stories differ as much as SF-Diff's do."""
    low, high = 0.52, 1.8
    for _ in range(6):
        middle = (low + high) / 2
        too_alike = quality.across(gpt.tell(tasks, middle, limit=110)) < across
        low, high = (middle, high) if too_alike else (low, middle)
    return round((low + high) / 2, 3)


@torch.inference_mode()
def left_to_right(model: SFDiff, prompt: str, seed: int, temperature: float) -> str:
    """The control without diffusion: the next-keyword head plans, and the same filler writes.

    It has `repeat_penalty` too, or repetition would flatter its perplexity.
    """
    scaffolder, device = model.scaffolder, model.device
    request = sfdiff.Request(model.vocabulary, random.Random(seed), prompt)
    template, limits = sfdiff.lay_out([request], model.config.block, device)
    words, hints = scaffolder.candidates(limits.words), scaffolder.hints(template)
    rng, cache = torch.Generator().manual_seed(seed), sfdiff.Cache(scaffolder, 1)
    scaffold, y = template.pinned.clone(), hints.new_zeros(1, 0, model.config.diffusion_width)
    for slot in range(scaffold.shape[1] - 1):
        cache.reserve(slot, 1)
        here, clean, no_slots = slice(slot, slot + 1), torch.arange(slot + 1), scaffold[:, :0]
        mask = sfdiff.scaffolder_mask(clean.to(device), no_slots[0], no_slots, model.config)
        rest = cache.places, hints[:, here], mask[:, :, slot:], words, cache
        forecast = scaffolder(scaffold[:, here], y, y[..., 0], no_slots, *rest)[1][0, 0]
        logits = words.table @ forecast + words.log_prior + limits.bans[limits.kind[0, slot + 1]]
        logits -= sfdiff.repeat_penalty(scaffold, slice(slot + 1, slot + 2), limits.words)[0, 0]
        if scaffold[0, slot + 1] == sfdiff.PAD:
            scaffold[0, slot + 1] = limits.words[sfdiff.pick(logits, temperature, rng)]
        if scaffold[0, slot + 1] == sfdiff.END:
            break
    plan = request.spell_scaffold(scaffold[0, : slot + 1].tolist())[1:]
    return model.generate(prompt, scaffold=plan, seed=seed)[0].text


@dataclass
class Bench:
    model: SFDiff
    gpt: Callable[[str], GPT]  # by name; the first call may train it
    real: list[str]  # validation stories. Tuning has those after the first HEADLINE
    device: torch.device
    temperatures: dict[str, float] = field(default_factory=dict)  # those matched so far

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.device)

    @functools.cached_property
    def prompts(self) -> list[str]:
        return [quality.sentences_of(story)[0] for story in self.real[:HEADLINE]]

    @functools.cached_property
    def ours(self) -> list[str]:
        return self.prompted(self.model, HEADLINE)

    @property
    def few(self) -> list[str]:
        return self.ours[:EXPERIMENT]

    def temperature(self, name: str) -> float:
        if name not in self.temperatures:
            tasks, across = list(map(Task, self.prompts)), quality.across(self.ours)
            self.temperatures[name] = matched_temperature(self.gpt(name), tasks, across)
        return self.temperatures[name]

    def theirs(self, name: str) -> list[str]:
        return self.gpt(name).tell(list(map(Task, self.prompts)), self.temperature(name))

    def prompted(self, model: SFDiff, n: int = EXPERIMENT, **sampler: Any) -> list[str]:
        return tell(model, [{"prompt": prompt} for prompt in self.prompts[:n]], **sampler)

    def score(self, stories: list[str], prompted: bool = True) -> dict[str, Any]:
        prompts = self.prompts[: len(stories)] if prompted else [""] * len(stories)
        defects = quality.defects(stories, prompts, self.model.vocabulary.tags)
        return self.judge.score(stories) | defects

    def headline(self) -> Table:
        sets = {"real stories": self.real[:HEADLINE], "SF-Diff": self.ours}
        sets |= {name: self.theirs(name) for name in SHAPES}
        sets["SF-Diff, unprompted"] = tell(self.model, [{}] * HEADLINE)
        second = Judge(self.device, quality.SECOND_JUDGE)
        return [
            {"Model": name, "Temperature": self.temperature(name) if name in SHAPES else ""}
            | self.score(stories, "unprompted" not in name)
            | {"Second judge": second.score(stories)["Perplexity"]}
            for name, stories in sets.items()
        ]

    def typed(self) -> Table:
        asks = [{"prompt": prompt} for prompt in typed.PROMPTS]
        ours = tell(self.model, asks)
        with patch.object(sfdiff, "mute", lambda epsilon, _: epsilon):
            unmuted = tell(self.model, asks)
        gpt, tasks = self.gpt("gpt"), list(map(Task, typed.PROMPTS))
        theirs = gpt.tell(tasks, matched_temperature(gpt, tasks, quality.across(ours)))
        tags = self.model.vocabulary.tags
        return [
            {"Model": name}
            | self.judge.score(stories)
            | columns(quality.defects(stories, typed.PROMPTS, tags), "Repeat", "Recall")
            | {"Pronoun": f"{typed.right_pronouns(stories):.0%}"}
            | {"Drift": f"{typed.drift(stories, tags):.0%}"}
            for name, stories in [("SF-Diff", ours), ("no `mute`", unmuted), ("gpt", theirs)]
        ]

    def sampler(self) -> Table:
        """The sampling aids, switched off one at a time."""
        sets = {"defaults": self.few}
        sets["`--plain`"] = self.prompted(self.model, plain=True)
        sets["`--plain --guidance 1 --noise 0.6`"] = self.prompted(
            self.model, plain=True, guidance=1, noise=0.6
        )
        sets["`--guidance 0`"] = self.prompted(self.model, guidance=0)
        for aid in ("repeat_penalty", "twin_penalty"):
            with patch.object(sfdiff, aid, return_value=0):
                sets[f"no `{aid}`"] = self.prompted(self.model)
        with patch.object(sfdiff, "ECHO_PENALTY", 0):
            sets["no `ECHO_PENALTY`"] = self.prompted(self.model)
        for aid in ("mute", "contrast"):
            with patch.object(sfdiff, aid, lambda unchanged, *_: unchanged):
                sets[f"no `{aid}`"] = self.prompted(self.model)
        shown = "Perplexity", "±", "Across", "Takeover", "Repeat", "Echo"
        return [{"Sampler": name} | columns(self.score(s), *shown) for name, s in sets.items()]

    def lengths(self) -> Table:
        """The two aids that decide where a story ends, which is past what the judge reads."""
        sets = {"real": self.real[:HEADLINE], "defaults": self.ours}
        for aid in ("end_penalty", "overrun"):
            with patch.object(sfdiff, aid.upper(), 0):
                sets[f"no `{aid}`"] = self.prompted(self.model, HEADLINE)
        return [{"Stories": name} | quality.rambling(stories) for name, stories in sets.items()]

    def schedules(self) -> Table:
        rows = []
        for steps, lag, buffer in SCHEDULES:
            score = self.score(self.prompted(self.model, steps=steps, lag=lag, buffer=buffer))
            shown = columns(score, "Perplexity", "±", "Across", "Words")
            rows.append({"Steps": steps, "Lag": lag, "Buffer": buffer} | shown)
        return rows

    def planners(self) -> Table:
        """The same filler around plans from different sources."""
        model, prompts, chance = self.model, self.prompts[:EXPERIMENT], random.Random(0)
        plans = [model.split(story)[0][: sfdiff.MAX_SLOTS] for story in self.real[:EXPERIMENT]]
        pool = [word for plan in plans for word in plan if word.isalpha()]
        scrambled = []
        for prompt, plan in zip(prompts, plans, strict=True):
            rest = plan[len(model.split(prompt)[0]) :]
            scrambled.append([chance.choice(pool) if word.isalpha() else word for word in rest])
        sets = {"diffusion": self.few}
        for temperature in (0.7, 0.8):
            told = [left_to_right(model, p, i, temperature) for i, p in enumerate(prompts)]
            sets[f"left to right, temperature {temperature}"] = told
        for name, scaffolds in [("the real story", plans), ("random keywords", scrambled)]:
            asks = [{"prompt": p, "scaffold": s} for p, s in zip(prompts, scaffolds, strict=True)]
            sets[name] = tell(model, asks)
        four = sfdiff.load(sfdiff.BUNDLED.with_name("four-classes.pt"), str(self.device))
        sets["`four-classes.pt`, with its own filler"] = self.prompted(four)
        return [{"Plan": name} | self.judge.score(stories) for name, stories in sets.items()]

    def patterns(self) -> Table:
        """Every content word in the first three sentences of real stories is blanked."""
        real = [" ".join(quality.sentences_of(story)[:3]) for story in self.real[: 2 * EXPERIMENT]]
        patterns = [self.model.split(text)[1] for text in real]
        bare = [sfdiff.BLANKS.sub("_", pattern) for pattern in patterns]
        sets = {"real words": real}
        for name, given in [("blanks with their class", patterns), ("bare blanks", bare)]:
            sets[name] = tell(self.model, [{"pattern": pattern} for pattern in given])
        return [{"Words": name} | self.judge.score(texts) for name, texts in sets.items()]

    def style(self) -> Table:
        patterns = [self.model.split(text)[1] for text in STYLES]
        filled = [self.model.generate(pattern=pattern, seed=0)[0].text for pattern in patterns]
        return [{"Text": a, "Its pattern, filled": b} for a, b in zip(STYLES, filled, strict=True)]

    def keywords(self) -> Table:
        """Three content words of each real story, in their order. The judge reads whole stories."""
        chance, vocabulary, asks, tasks = random.Random(0), self.model.vocabulary, [], []
        for story in self.real[: 2 * EXPERIMENT]:
            own = [
                w
                for w in dict.fromkeys(sfdiff.tokenize(story))
                if vocabulary.closest(w) in vocabulary.content
            ]
            words = sorted(chance.sample(own, 3), key=own.index)
            asks.append({"keywords": words})
            spots = sorted(chance.sample(range(1, 160, 2), 3))
            tasks.append(Task(keywords=dict(zip(spots, words, strict=True))))
        gpt = functools.partial(self.gpt("gpt").tell, temperature=self.temperature("gpt"))
        pairs = {
            "SF-Diff": (tell(self.model, [{}] * len(asks)), tell(self.model, asks)),
            "gpt, forced words": (gpt([Task()] * len(tasks)), gpt(tasks)),
        }
        rows = []
        for name, sets in pairs.items():
            free, steered = (self.judge.score(stories, 250)["Perplexity"] for stories in sets)
            rows.append(
                {
                    "Model": name,
                    "Unsteered": free,
                    "Steered": steered,
                    "Ratio": round(steered / free, 2),
                }
            )
        return rows

    def endings(self) -> Table:
        """Given a real story's first and last sentences, do the last one's topics come between?"""
        stories = [quality.sentences_of(story) for story in self.real[:HEADLINE]]
        endings, tags = [sentences[-1] for sentences in stories], self.model.vocabulary.tags
        asks = [{"prompt": p, "ending": e} for p, e in zip(self.prompts, endings, strict=True)]
        ours = tell(self.model, asks)
        sets = {
            "real stories": [" ".join(sentences[:-1]) for sentences in stories],
            "SF-Diff": [s.removesuffix(e) for s, e in zip(ours, endings, strict=True)],
            "gpt, ending appended": self.theirs("gpt"),
        }
        rates = {
            name: quality.recurring(
                endings, [s[len(p) :] for s, p in zip(texts, self.prompts, strict=True)], tags
            )
            for name, texts in sets.items()
        }
        return [
            {
                "Model": name,
                "In the middle": f"{rate:.0%}",
                "Over real": round(rate / rates["real stories"], 2),
            }
            for name, rate in rates.items()
        ]
