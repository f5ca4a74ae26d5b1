"""The example's couplets scan and rhyme."""

import pytest

verse = pytest.importorskip("examples.verse")


def test_couplets_scan_and_rhyme(bundled):
    poet = verse.Poet(bundled)
    assert verse.syllables("The little _noun ran away.", poet.sounds) == 6
    cat, hat, dog = (verse.rhyme(word, poet.sounds) for word in ("cat", "hat", "dog"))
    assert cat == hat != dog
    for seed, length in enumerate((8, 10)):
        lines = poet.couplet(length, seed)
        first, second = (line.split()[-1][:-1] for line in lines)
        assert [verse.syllables(line, poet.sounds) for line in lines] == [length, length]
        assert first != second
        assert verse.rhyme(first, poet.sounds) == verse.rhyme(second, poet.sounds)
