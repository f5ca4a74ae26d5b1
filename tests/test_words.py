"""Text survives the trip through words, scaffold and pattern."""

import random

import numpy as np
import pytest
import toy

import data
import sfdiff
from sfdiff import UNK, Vocabulary, normalise, spell, tokenize

PIECES = [
    *"aZé9_ \n\t.,!?;:()\"'“”‘’-<>=😀猫\\",
    *["  ", "'s", "dog", "Lily", "The", "don't", "3.5", "...", "<end>", "<blank>", "ice-cream"],
    *["Mr.", "1,000"],
]


def random_texts(n):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randrange(25))) for _ in range(n)]


@pytest.mark.parametrize("keyword_tags", [("noun",), sfdiff.CONTENT_TAGS])
def test_scaffold_and_pattern_give_back_the_normalised_text(keyword_tags):
    for text in random_texts(1500) + toy.stories(20):
        words = tokenize(text)
        tags = {word: toy.TAGS.get(word, "filler") for word in words if word not in sfdiff.RESERVED}
        vocabulary = Vocabulary(tags, keyword_tags)
        ids = vocabulary.encode(words)
        scaffold, pattern = data.split(np.array(ids), np.array(vocabulary.is_keyword)[ids])
        merged = [scaffold.pop(0) if i == sfdiff.BLANK else i for i in pattern]
        assert "".join(spell([vocabulary.words[i] for i in merged])) == normalise(text)


def test_both_spellings_of_an_accent_are_one_word():
    assert tokenize("cafe\u0301") == tokenize("café") == ["<begin>", "café"]


def test_typed_text_cannot_make_a_reserved_word():
    assert not {"<end>", "<blank>"} & set(tokenize("<end> <blank>"))


@pytest.mark.parametrize(
    ("keyword_tags", "expected"),
    [(("noun",), "Lily ball ."), (sfdiff.CONTENT_TAGS, "Lily found very red ball .")],
)
def test_keyword_tags_choose_the_scaffold(keyword_tags, expected):
    vocabulary = Vocabulary(toy.TAGS, keyword_tags)
    words = tokenize("Lily found a very red ball.")[1:]
    assert [w for w in words if vocabulary.is_keyword[vocabulary.ids[w]]] == expected.split()


def test_letter_case_and_stand_ins():
    vocabulary = Vocabulary(toy.TAGS, ["noun"])
    assert vocabulary.closest("DOG") == vocabulary.ids["dog"]
    assert vocabulary.closest("lily") == vocabulary.ids["Lily"]
    assert vocabulary.closest("zebra") == UNK
    found = vocabulary.stand_ins(tokenize("Dog saw Lily, Zorb and a cat named Cake."))
    assert found == {"Zorb": vocabulary.ids["Tom"], "Cake": vocabulary.ids["Mia"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A boy called Zorb ran.", ["Tom"]),
        ("Mr. Zorb ran.", ["Tom"]),
        ("Zorb was a big king.", ["Tom"]),
        ("Zorb ran, and he fell.", ["Tom"]),
        ("Zorb saw a boy.", ["Lily"]),
        ("Zorb ran. Ben lost his ball.", ["Lily"]),
        ("Zorb and his sister, Quix.", ["Tom", "Lily"]),
        ("Lily saw her sister Quix.", ["Mia"]),
        ("Tom and Ben saw Mr. Zorb.", ["Lily"]),  # the toy language has no other boy
    ],
)
def test_a_stand_in_has_the_gender_that_the_text_gives(text, expected):
    vocabulary = Vocabulary(toy.TAGS, ["noun"])
    assert [vocabulary.words[i] for i in vocabulary.stand_ins(tokenize(text)).values()] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Once there was a little hedgehog.", {"hedgehog": "fox"}),
        ("A hedgehog", {"hedgehog": "fox"}),
        ("A walrus and his llama were sad. The walrus ran.", {"walrus": "fox", "llama": "goat"}),
        ("The fox met a tiny mermaid in the sea.", {"mermaid": "goat"}),
        ("A ferocious lion ran.", {}),
        ("It was a teensy bug.", {}),
        ("The llamas ran.", {}),
        ("Tom ate a burrito.", {}),
        ("The dog ran.", {}),
    ],
)
def test_an_animal_stands_in_for_an_unknown_character(bundled, text, expected):
    found = bundled.vocabulary.stand_ins(tokenize(text))
    assert {word: bundled.vocabulary.words[i] for word, i in found.items()} == expected


def test_titles_and_numbers_end_no_sentence():
    words = tokenize("Mr. Ben paid Dr. Lee 3.50... at 10:30.")
    assert words[1:] == ["Mr.", "Ben", "paid", "Dr.", "Lee", "3.50", "...", "at", "10:30", "."]


@pytest.mark.parametrize("text", ['a "b" c', 'a,"b". c', '("b")', 'a " b " c', '"b," a'])
def test_quote_marks_face_their_text(text):
    assert [word for word in tokenize(text) if word in "“”"] == ["“", "”"]


def test_a_stray_space_mark_never_merges_two_words():
    assert (
        "".join(spell(["The", "<space>", "dog", "<space>", "-", "<space>", "cat"])) == "The dog-cat"
    )


@pytest.mark.parametrize(
    ("before", "word", "expected"),
    [
        ("", "dog", "Dog"),
        ("Tom ran.", "the", "The"),
        ('Tom said, "', "the", "The"),
        ('"Go."', "dog", "Dog"),
        ("Tom and", "It", "it"),
        ("Tom,", "The", "the"),
        ('"Go,"', "It", "it"),
        ("Tom saw", "Lily", "Lily"),
        ("Tom saw", "Zorb", "Zorb"),
        ("Tom and", "I", "I"),
        ("Tom saw Mr.", "dog", "Dog"),
        ("Tom saw...", "dog", "dog"),
        ('"Go!"', "said", "said"),
        ('"Go!"', "The", "The"),
    ],
)
def test_a_capital_follows_from_the_place(before, word, expected):
    vocabulary = Vocabulary(toy.TAGS | {"I": "pronoun"}, ["noun"])
    assert vocabulary.recase(word, tokenize(before)) == expected
