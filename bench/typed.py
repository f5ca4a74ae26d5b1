"""Openings as users type them. Most real stories start "Once upon a time" or "One day"."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

OPENINGS = [  # model-written
    "{name} lost {own} red mitten in the snow.",
    "{name} did not want to go to school.",
    "One morning, {name} found a key under {own} bed.",
    "{name} woke up in the middle of the night.",
    "{name} wanted to bake a cake.",
    "{name} was afraid of the dark.",
    "{name} saw a strange egg in the garden.",
    "It was {name}'s birthday.",
    "{name} went to the beach with {own} bucket.",
    "{name} had a secret.",
    "{name} built a boat out of wood.",
    "On Monday, {name} missed the bus.",
    "{name} could not find {own} shoes.",
    "{name} heard a noise in the kitchen.",
    "{name} planted a seed.",
    "{name} climbed the tallest tree in the park.",
]
GIRLS = ["Lily", "Mia", "Anna", "Kate", "Ruby", "Julia"]  # the last three of each are rare
BOYS = ["Tom", "Ben", "Jack", "George", "Paul", "Frank"]
PRONOUNS = {  # prompt -> the pronoun for its only character
    opening.format(name=name, own=own): pronoun
    for girl, boy in zip(GIRLS, BOYS, strict=True)
    for name, own, pronoun in [(girl, "her", "She"), (boy, "his", "He")]
    for opening in OPENINGS
}
PROMPTS = list(PRONOUNS)
PERSON = re.compile(
    r"(?i)(mom|mum|dad)(my|dy|ma)?|(grand)?(ma|pa|mother|father)|brother|sister|boy|girl|(wo)?man"
    r"|lady|friend|teacher|Mrs?"
)


def right_pronouns(stories: Sequence[str]) -> float:
    """Of the stories that go on from PROMPTS with He, She or They, the share in which it fits."""
    return statistics.fmean(
        said[1] == pronoun
        for (prompt, pronoun), story in zip(PRONOUNS.items(), stories, strict=True)
        if (said := re.match(r" (He|She|They)\b", story[len(prompt) :]))
    )


def drifts(story: str, prompt: str, tags: dict[str, str]) -> bool:
    """Whether the other gender's pronoun comes before a second name or a word for a person."""
    for word in re.findall(r"\w+", story[len(prompt) :]):
        if word.title() in ("He", "She") and word.title() != PRONOUNS[prompt]:
            return True
        if PERSON.fullmatch(word) or (tags.get(word) == "name" and word not in prompt):
            return False
    return False


def drift(stories: Sequence[str], tags: dict[str, str]) -> float:
    return statistics.fmean(drifts(s, p, tags) for s, p in zip(stories, PROMPTS, strict=True))
