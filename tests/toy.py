"""A toy language, toy models, and a way to run the two commands."""

import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch

import data
import sfdiff

ROOT = Path(__file__).parent.parent
NAMES = ["Lily", "Tom", "Mia", "Ben"]
NOUNS = ["dog", "cat", "ball", "park", "tree", "bird", "box", "cake"]
VERBS = ["found", "saw", "liked", "lost"]
ADJECTIVES = ["red", "big", "happy", "small"]
PENN = (
    dict.fromkeys(NAMES, "NNP")
    | dict.fromkeys(NOUNS, "NN")
    | dict.fromkeys([*VERBS, "named", "said", "was"], "VBD")
    | dict.fromkeys(ADJECTIVES, "JJ")
    | {"very": "RB"}
)
TAGS = (
    dict.fromkeys(["A", "The", "a", "the", "was", ",", "in", "'s"], "filler")
    | dict.fromkeys(NAMES, "name")
    | dict.fromkeys(NOUNS, "noun")
    | dict.fromkeys([*VERBS, "named", "said"], "verb")
    | dict.fromkeys(ADJECTIVES, "adj")
    | {"very": "adv", "It": "pronoun"}
)


def stories(n, seed=0):
    pick = random.Random(seed).choice
    return [
        f"A {pick(NOUNS)} named {(name := pick(NAMES))} {pick(VERBS)} a {pick(ADJECTIVES)} "
        f"{pick(NOUNS)}. {name}'s {pick(NOUNS)} was in the {pick(NOUNS)}. "
        f'{name} said, "It was very {pick(ADJECTIVES)}!"'
        for _ in range(n)
    ]


def config(**changes):
    small = {"width": 32, "scaffolder_layers": 2, "filler_layers": 2, "block": 4}
    return sfdiff.Config(**small | changes)


def random_model(**changes):
    """Weights that start at zero are drawn too, or they would hide the paths behind them."""
    torch.manual_seed(0)
    model = sfdiff.SFDiff(config(**changes), TAGS)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.normal_(0, 0.2)
    return model


def encode(model, text):
    return data.cut(model.vocabulary.encode(sfdiff.tokenize(text)), Counter())[0]


def batch(model, texts, seed=0):
    return data.make_batch(
        [encode(model, t) for t in texts], model.vocabulary, model.config, [seed]
    )


def lay_out(model, *prompts, **given):
    """The template and limits of one story for each prompt."""
    chance = random.Random(0)
    requests = [sfdiff.Request(model.vocabulary, chance, p, **given) for p in prompts or [""]]
    return sfdiff.lay_out(requests, model.config.block, torch.device("cpu"))


def run(script, *flags, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, ROOT / script, *map(str, flags)],
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=os.environ | environment,
        timeout=600,
        check=False,
    )
