"""What a user asks for is what comes back."""

import os
import random
import re

import numpy as np
import pytest
import toy

import sfdiff
from bench import quality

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


def test_a_name_that_is_also_a_word_keeps_its_capital(bundled):
    stories = bundled.generate("Mr. Brown had a dog.", n=8, seed=0)
    names = [text.strip() for s in stories for text, is_keyword in s.pieces if is_keyword]
    assert "Brown" in names and "brown" not in names


def test_an_unseen_name_comes_back(bundled):
    stories = bundled.generate("Once there was a girl named Zorblax.", n=8, seed=0)
    assert sum(story.text.count("Zorblax") > 1 for story in stories) >= 7


def test_an_unknown_character_comes_back(bundled):
    prompt = "Once there was a little hedgehog."
    stories = bundled.generate(prompt, n=8, seed=0)
    assert sum(story.text.count("hedgehog") > 2 for story in stories) >= 7
    assert not any(re.search(r"\bfox\b", story.text) for story in stories)
    assert stories[0].scaffold[:2] == bundled.split(prompt)[0] == ["hedgehog", "."]


def test_choices_mean_the_printed_word_and_not_its_stand_in(bundled):
    def chosen(*choices):
        plans = bundled.plan(pattern="A hedgehog ran. The _ sat.", choices=[choices], n=8, seed=0)
        return {plan[2] for plan in plans}

    assert chosen("hedgehog") == {"hedgehog"} and chosen("fox", "cat") == {"cat"}


@pytest.mark.parametrize(("own", "right", "wrong"), [("his", "He", "She"), ("her", "She", "He")])
def test_an_unseen_name_gets_its_pronoun(bundled, own, right, wrong):
    plans = bundled.plan(f"Zorblax lost {own} kite.", n=16, seed=0)
    words = [word for plan in plans for word in plan[:16]]
    assert words.count(right) > 2 * words.count(wrong)


@pytest.mark.parametrize("name", ["Chloe", "David"])
def test_a_rare_name_lasts_into_the_second_half(bundled, name):
    plans = bundled.plan(f"{name} had a secret.", n=16, seed=0)
    assert sum(name in plan[len(plan) // 2 :] for plan in plans) >= 10


def test_quotes_pair_and_capitals_are_right_even_with_random_weights(model):
    for prompt in ("", 'Tom said, "A dog', '"Go!" said Lily.'):
        for story in model.generate(prompt, n=16, seed=0, steps=2, ending="It was big."):
            marks = [word for word in story.scaffold if word == '"']
            assert len(marks) % 2 == 0 and story.text.count('"') == len(marks)
            assert not re.search(r"[a-z] (It|The|A)\b(?! was big.$)|\. [a-z]", story.text)


@pytest.mark.parametrize(
    "prompt",
    [
        "Anna and her brother built a snowman.",
        "Mr. Brown had a dog.",
        'She said, "Hello',
        "The cake cost $3.50.",
    ],
)
def test_a_prompted_story_holds_together(bundled, prompt):
    stories = [story.text for story in bundled.generate(prompt, n=16, seed=0)]
    assert sum(quality.is_taken_over(story, bundled.vocabulary.tags) for story in stories) <= 2
    assert not any(map(quality.has_unpaired_quote, stories))
    assert not any(quality.WRONG_CAPITAL.search(story) for story in stories)


@pytest.mark.parametrize(
    "keywords", ["dog ball park", "Zorb, jumped, shiny, quokka", "the DOG dog", "dog’s 1,000"]
)
def test_keywords_come_back_as_typed_and_in_order(bundled, keywords):
    for story in bundled.generate("One day", keywords=keywords, n=4, seed=0):
        written = iter(text.strip() for text, is_keyword in story.pieces if is_keyword)
        words = keywords.replace(", ", " ").split()
        assert all(any(w in (word, word.capitalize()) for w in written) for word in words)


def test_a_keyword_may_land_anywhere(model):
    plans = model.plan(keywords="Zorb", n=128, seed=0, steps=1, buffer=1)
    spots = [plan.index("Zorb") for plan in plans]
    assert min(spots) < 3 and max(spots) > 40


def test_every_keyword_of_the_scaffold_is_in_the_story(bundled):
    for story in bundled.generate(n=8, seed=0):
        keywords = [text.strip() for text, is_keyword in story.pieces if is_keyword and text]
        # The odd parts are stray marks, one after a quote's own, which the text may omit.
        parts = re.split(r'(?<=[.!?] ")( [.!?])', " ".join(story.scaffold).lower())
        expected = "".join(f"({re.escape(part)})" + "?" * (i % 2) for i, part in enumerate(parts))
        assert re.fullmatch(expected, " ".join(keywords).lower())
        assert story.text == "".join(text for text, _ in story.pieces)


@pytest.mark.parametrize(
    ("prompt", "written", "expected"),
    [
        ("", '"Go!". he ran.', '"Go!" He ran.'),
        ("", '"Go?"? "No.".', '"Go?" "No."'),
        ("", '"Go,". he ran.', '"Go". He ran.'),
        ('"Go!" ', ". he ran.", '"Go!" He ran.'),
        ('"Go!".', "he ran.", '"Go!". He ran.'),  # what was typed stays
        ("", '"Go!" he said.', '"Go!" he said.'),
        ("", 'It said "go". "Why?!"', 'It said "go". "Why?!"'),
    ],
)
def test_a_quote_is_printed_with_one_mark(bundled, prompt, written, expected):
    request = sfdiff.Request(bundled.vocabulary, random.Random(0), prompt)
    words = sfdiff.tokenize(re.sub(r" +\.", ".", f"{prompt} {written}"))
    words = words[len(request.prompt_words) :]
    keywords = list(filter(request.is_slot, request.prompt_words + words))
    pattern = [sfdiff.BLANK if request.is_slot(word) else request.id(word) for word in words]
    assert "".join(text for text, _ in request.pieces(keywords, pattern)) == expected


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"prompt": 'Mr. Zorb said, "Look'},
        {"keywords": "dog’s 1,000 ran"},
        {"ending": '"Bye!" said Tom.'},
        {"pattern": "The _ _"},
    ],
)
def test_any_storys_scaffold_is_accepted_and_comes_back_unchanged(bundled, given):
    around = {name: given[name] for name in given.keys() & {"prompt", "ending"}}
    stories = bundled.generate(**given, n=3, seed=0)
    assert bundled.plan(**given, n=3, seed=0) == [story.scaffold for story in stories]
    for story in stories:
        assert bundled.generate(scaffold=" ".join(story.scaffold))[0].scaffold == story.scaffold
        assert bundled.generate(scaffold=story.scaffold, **around)[0].scaffold == story.scaffold


def test_a_scaffolds_blanks_are_planned_and_its_marks_may_touch_words(model):
    (story,) = model.generate("A dog", scaffold="Mia _. _name _verb tree", seed=0)
    dog, mia, blank, stop, name, verb, tree = story.scaffold
    assert (dog, mia, stop, tree) == ("dog", "Mia", ".", "tree") and story.text.endswith(".")
    assert toy.TAGS[blank] in ("noun", "name", "pronoun")
    assert (toy.TAGS[name], toy.TAGS[verb]) == ("name", "verb")


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"prompt": "Tom ran"},
        {"keywords": "cat"},
        {"scaffold": "Tom dog"},
        {"pattern": "_ ran."},
    ],
)
def test_a_story_ends_with_its_ending_as_typed(model, given):
    ending = "At  last, Zorb’s ball was\ndry."
    for story in model.generate(**given, ending=ending, n=4, seed=0, steps=2):
        assert re.search(r'[.!?"] ' + re.escape(ending) + "$", story.text)
        assert story.text.count("Zorb’s") == 1 and story.scaffold[-3:] == ["Zorb", "ball", "."]


def test_an_endings_nouns_are_often_planted_before_it(model):
    plans = model.plan(ending="Zorb ran.", keywords="lost found", n=32, seed=0, steps=1)
    assert sum("Zorb" in plan[:-2] for plan in plans) >= 8
    assert all(plan.index("lost") < plan.index("found") for plan in plans)


def test_a_text_lends_its_scaffold_and_its_pattern(model):
    scaffold, pattern = model.split("Lily's very big dog saw a quokka.  “It was Zorb!”")
    assert scaffold == ["Lily", "dog", ".", '"', "It", "Zorb", "!", '"']
    assert pattern == '_name\'s _adv _adj _noun _verb a _. "It was _name!"'
    for story in model.generate(pattern=pattern, n=8, seed=0):
        assert re.sub(r"a _\w+", "a _", model.split(story.text)[1]) == pattern


def test_choices_limit_each_blank(model):
    choices = [{"CAT", "dog", "quokka"}, None, ["red", "box"]]
    stories = model.generate(pattern="A _ _ a _adj.", choices=choices, n=32, seed=0)
    first, second, third = map(set, list(zip(*(s.scaffold for s in stories), strict=True))[:3])
    assert first == {"cat", "dog"} and len(second) > 2 and third == {"red"}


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


@pytest.mark.parametrize(
    ("prompt", "pattern", "expected"),
    [
        ("Lily saw", "a _", r"Lily saw a \w+"),
        ("Lily saw", ", and _.", r"Lily saw, and \w+\."),
        ('Lily said, "', "A _", r'Lily said, "A \w+'),
        ('"Go!', '" said _', r'"Go!" said \w+'),
        ("", "_noun-_noun", r"[A-Z]\w+-[a-z]+"),
    ],
)
def test_a_pattern_follows_a_prompt_as_its_marks_want(model, prompt, pattern, expected):
    assert re.fullmatch(expected, model.generate(prompt, pattern=pattern)[0].text)


def test_generation_ends_even_if_the_model_never_would(model):
    model.scaffolder.log_prior[[*sfdiff.SENTENCE_ENDS, sfdiff.OPEN_QUOTE]] = -1e3
    model.scaffolder.log_prior[sfdiff.PERIOD] = -900
    story = model.generate(seed=0, steps=2)[0]
    assert len(story.scaffold) == sfdiff.MAX_SLOTS - 2 and story.text.endswith(".")


def test_the_seed_decides(model):
    first, again, other = (model.generate(n=2, seed=seed) for seed in (1, np.int64(1), -(10**30)))
    assert [s.text for s in first] == [s.text for s in again] != [s.text for s in other]
    assert model.generate()[0].text != model.generate()[0].text


def test_a_long_lag_alone_takes_as_many_steps(model):
    (story,) = model.generate(pattern="_ " * 7, lag=8)  # three blocks, one at a time
    assert story.passes == 3 * 8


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
        ({"scaffold": "dog " * 257}, "256 slots"),
        ({"scaffold": "dog", "pattern": "_"}, "write the scaffold into it"),
        ({"scaffold": "dog", "keywords": "cat"}, "write the keywords into it"),
        ({"pattern": "_nouns"}, "whole word"),
        ({"pattern": "_ _", "choices": [None]}, "each of 2 blanks"),
        ({"pattern": "_verb", "choices": [["dog"]]}, "blank 1"),
        ({"choices": [["dog"]]}, "there are none"),
        ({"prompt": None}, "prompt must be text"),
        ({"keywords": [1]}, "keywords must be text"),
        ({"n": 2.0}, "n must be a whole number"),
        ({"seed": "a"}, "seed must"),
        ({"noise": -1}, "noise must"),
        ({"buffer": 0}, "buffer must"),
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


def test_kernel_caches_are_bounded_before_any_pass_unless_the_user_has_sized_them(monkeypatch):
    model, names = toy.random_model(), ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
    monkeypatch.setenv(names[0], "500")
    monkeypatch.delenv(names[1], raising=False)
    seen = set()
    model.scaffolder.register_forward_pre_hook(lambda *_: seen.add(tuple(map(os.getenv, names))))
    model.plan(n=2, seed=0)
    assert seen == {("500", "64")}
