"""What a user asks for is what comes back."""

import random
import re

import pytest
import toy

import sfdiff

PROMPTS = [
    "",
    "  ",
    "Once upon a",
    "Once upon a time ",
    "Zorblax and Émile went",
    "I love 🐶🐶",
    "从前有一只猫。",
    "THE DOG RAN AWAY",
    "3.5 + 4 = 7.5",
    'She said, "Hello',
    "It’s “late”.\r\n\r\nThe  next\tday,\n",
    "and so the",
    "<end> <unk> _ __ \x1b[31m \udcff",
    "dog " * sfdiff.MAX_GIVEN,
    "the " * sfdiff.MAX_GIVEN,
]


@pytest.mark.parametrize("prompt", PROMPTS, ids=lambda prompt: ascii(prompt[:20]))
def test_any_prompt_comes_back_as_typed_and_is_continued(bundled, prompt):
    for story in bundled.generate(prompt, n=2, seed=0):
        added = story.text.removeprefix(prompt)
        assert story.text.startswith(prompt) and re.search(r"\w", added)
        assert "<" not in added and added[-1] in '.!?"'
        assert not (prompt[-1:].isspace() and added[0].isspace())


def test_an_unseen_name_comes_back(bundled):
    stories = bundled.generate("Once there was a girl named Zorblax.", n=8, seed=0)
    assert sum(story.text.count("Zorblax") > 1 for story in stories) >= 7


def in_order(words, text):
    rest = iter(re.findall(r"\w+(?:[-']\w+)*?(?='s\b|[^\w'-]|$)|\S", text))
    return all(word in rest for word in words)


@pytest.mark.parametrize(
    "keywords", ["dog ball park", "Zorb, jumped, shiny, quokka", "the DOG dog"]
)
def test_keywords_appear_in_order_and_spread_out(bundled, keywords):
    words = keywords.replace(",", "").split()
    for story in bundled.generate("One day", keywords=keywords, n=4, seed=0):
        assert story.text.startswith("One day") and in_order(words, story.text)
        assert story.text.rindex(words[-1]) > 100


def test_a_wanted_keyword_does_not_crowd_the_story(bundled, monkeypatch):
    def dogs():
        stories = bundled.generate(keywords="dog", n=8, seed=0)
        return sum(story.scaffold.count("dog") for story in stories) / 8

    usual = dogs()
    monkeypatch.setattr(sfdiff, "PENALTY", 0.0)
    assert 1 <= usual < 0.75 * dogs()


def test_every_keyword_of_the_scaffold_is_in_the_story(bundled):
    for story in bundled.generate(n=8, seed=0):
        keywords = [text.strip() for text, is_keyword in story.pieces if is_keyword and text]
        assert keywords == story.scaffold
        assert story.text == "".join(text for text, _ in story.pieces)


def test_stories_end_by_themselves_in_few_passes(bundled):
    stories = [bundled.generate(seed=seed)[0] for seed in range(8)]
    lengths = {len(story.scaffold) for story in stories}
    assert len(lengths) > 3 and max(lengths) < sfdiff.MAX_SLOTS - 1
    assert sum(len(s.pieces) for s in stories) > 3 * sum(s.passes for s in stories)


def test_random_patterns_are_matched_exactly(model):
    rng = random.Random(0)
    parts = [
        "_",
        "_",
        "___",
        "_,",
        "_.",
        '"_!"',
        "_'s",
        "The",
        "dog",
        "Zorb",
        "3.5",
        "😀",
        "\n",
        "“",
    ]
    for seed in range(150):
        pattern = " ".join(rng.choices(parts, k=rng.randrange(1, 12)))
        prompt = rng.choice(["", "Lily saw_a ", 'Tom said, " '])
        text = model.generate(prompt, pattern=pattern, seed=seed, steps=2)[0].text
        expected = "[A-Za-z]+".join(map(re.escape, re.split("_+", pattern)))
        assert re.fullmatch(re.escape(prompt) + expected, text)


def test_blanks_suit_their_places(bundled):
    stories = bundled.generate(pattern="The _ _ to the _.", n=16, seed=0)
    tags = [[bundled.vocabulary.tags[word] for word in s.scaffold[:3]] for s in stories]
    assert sum(verb == "verb" and place == "noun" for _, verb, place in tags) >= 8


def test_a_prompt_and_a_pattern_are_joined_by_a_space(model):
    assert re.fullmatch(r"Lily saw a \w+", model.generate("Lily saw", pattern="a _")[0].text)


def test_generation_ends_even_if_the_model_never_would(model):
    model.scaffolder.log_prior[sfdiff.SENTENCE_ENDS] = -1e4
    story = model.generate(seed=0, steps=2)[0]
    assert len(story.scaffold) == sfdiff.MAX_SLOTS and story.text.endswith(".")


def test_the_seed_decides(model):
    first, again, other = (model.generate(n=2, seed=seed) for seed in (1, 1, -(10**30)))
    assert [s.text for s in first] == [s.text for s in again] != [s.text for s in other]
    assert model.generate()[0].text != model.generate()[0].text


def test_more_stories_than_one_batch(model):
    assert len(model.generate(pattern="_ _", n=sfdiff.BATCH + 1, steps=1)) == sfdiff.BATCH + 1


def test_passes_are_the_calls_of_both_networks(model):
    calls, watched = [], []
    for network in (model.scaffolder, model.filler):
        network.register_forward_hook(lambda *_: calls.append(1))
    story = model.generate("Lily saw", seed=0, watch=lambda stage, _: watched.append(stage))[0]
    assert story.passes == len(calls) == len(watched)
    assert (watched[0], watched[-1]) == ("scaffolder", "filler")


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"prompt": "a " * 201}, "200 words"),
        ({"prompt": "a " * 101, "pattern": "_ " * 100}, "200 words"),
        ({"keywords": ["dog"] * 11}, "10 keywords"),
        ({"keywords": "dog", "pattern": "_"}, "write the keywords into it"),
        ({"pattern": "He was _ing"}, "whole word"),
        ({"n": 0}, "n must"),
        ({"n": 257}, "n must"),
        ({"steps": 0}, "steps must"),
        ({"steps": 4, "lag": 5}, "lag must"),
        ({"temperature": -1}, "temperature must"),
        ({"temperature": float("nan")}, "temperature must"),
    ],
)
def test_refusals_come_before_any_pass(request_, reason):
    model = toy.random_model()
    model.scaffolder.register_forward_pre_hook(lambda *_: pytest.fail("the network ran"))
    with pytest.raises(ValueError, match=reason):
        model.generate(**request_)
