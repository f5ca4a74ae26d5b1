"""Text survives the trip through words, scaffold and pattern."""

import random

import pytest
import toy

import sfdiff
from sfdiff import UNK, Vocabulary, merge, normalise, spell, split, tokenize

PIECES = [
    *"aZé9_ \n\t.,!?;:()\"'“”‘’-<>=😀猫\\",
    *["  ", "'s", "dog", "Lily", "The", "don't", "3.5", "...", "<end>", "<blank>", "ice-cream"],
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
        parts = split(ids, [vocabulary.is_keyword[i] for i in ids])
        scaffold, pattern = ([vocabulary.words[i] for i in part] for part in parts)
        assert "".join(spell(merge(scaffold, pattern))) == normalise(text)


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
