"""Own text: reading, tagging, splitting, the cache and batches."""

import csv
import io
import itertools
import json
import os
import textwrap
from collections import Counter

import numpy as np
import pytest
import torch
import toy

import corpus
import data
import sfdiff
from sfdiff import BEGIN, END

STORIES = toy.stories(60)
CLEAN = "\n<|endoftext|>\n".join(STORIES) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": story}) + "\n" for story in STORIES)


def table(header, delimiter):
    file = io.StringIO()
    rows = [[i, story.replace(". ", ".\n\n", 1)][-len(header) :] for i, story in enumerate(STORIES)]
    csv.writer(file, delimiter=delimiter).writerows([header, *rows, []])
    return file.getvalue()


AS_SAVED = {
    "lines.txt": "\n".join(STORIES) + "\n\n",
    "lines-crlf.txt": "\ufeff" + " \r\n".join(STORIES),
    "one.csv": table(["text"], ","),
    "one-column.txt": table(["text"], ","),
    "comma.csv": "\ufeff" + table(["id", "Text"], ","),
    "semicolon.csv": table(["id", " STORY"], ";") + ";\n",
    "tab.tsv": table(["id", "story"], "\t"),
    "table.txt": table(["id", "text"], "\t"),
    "array.json": json.dumps([{"story": story, "source": "x"} for story in STORIES], indent=1),
    "array.txt": json.dumps([{"Text": story} for story in STORIES]),
    "strings.json": json.dumps(STORIES),
    "story.jsonl": JSONL.replace('"text"', '"story"'),
    "both-marks.txt": "".join(f"<|startoftext|>{story}<|endoftext|>\n" for story in STORIES),
    "start-marks.txt": "".join(f"<|startoftext|>{story}\n" for story in STORIES),
    "bom.txt": "\ufeff" + CLEAN,
    "crlf.txt": CLEAN.replace("\n", "\r\n"),
    "cr.txt": CLEAN.replace("\n", "\r"),
    "curly.txt": CLEAN.replace(' "', " “").replace('"', "”").replace("'", "’"),
    "garbled.txt": CLEAN.replace(' "', " â€œ").replace('"', "â€").replace("'", "â€™"),
    "wrapped.txt": "\n<|endoftext|>\n".join(textwrap.fill(story, 30) for story in STORIES),
    "empty-stories.txt": "<|endoftext|>\n\n" + CLEAN.replace("|>", "|>\n \n<|endoftext|>"),
    "no-newline.txt": CLEAN.rstrip(),
    "one-line.txt": "<|ENDOFTEXT|>".join(STORIES),
    "blank-lines.txt": "\n \n\n".join(textwrap.fill(story, 30) for story in STORIES),
    "lines.jsonl": JSONL,
    "lines-bom.txt": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
}


def prepare(*paths, tags=100, **how):
    return corpus.prepare(corpus.Source(paths, **how), tags)


def write(path, text):
    path.write_bytes(text.encode())
    return path


def every(stories):
    return [stories[i] for i in range(len(stories))]


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them_equal_the_clean_file(tmp_path, text_file, name):
    text = prepare(write(tmp_path / name, AS_SAVED[name]))
    assert text.fingerprint == prepare(text_file).fingerprint


def test_several_files_equal_one(tmp_path, text_file):
    first = write(tmp_path / "a.txt", "\n\n".join(STORIES[:30]))
    second = write(tmp_path / "b.jsonl", "".join(JSONL.splitlines(True)[30:]))
    assert prepare(first, second).fingerprint == prepare(text_file).fingerprint


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"<|endoftext|>\n \n", "empty"),
        (b"A dog.", "too small"),
        (" ".join(STORIES[:8]).encode(), "too small"),
        ((CLEAN + "café").encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (JSONL.encode() + b'{"body": "A dog."}', "line 61"),
        (JSONL.encode() + b'{"text": null}', "line 61"),
        (JSONL.encode()[:-9], "line 60"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, contents, cause):
    (tmp_path / "mine.txt").write_bytes(contents)
    for _ in range(2):  # a failure leaves no cache behind
        with pytest.raises(ValueError, match=f"mine.txt: .*{cause}"):
            prepare(tmp_path / "mine.txt")


def test_many_processes_prepare_what_one_does_and_report_bad_files(tmp_path, monkeypatch):
    path = write(tmp_path / "many.txt", "\n\n".join(toy.stories(2500)))
    alone = prepare(path)
    monkeypatch.setenv("SFDIFF_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(corpus, "PARALLEL_BYTES", 0)
    together = prepare(path, tags=alone.tags)
    assert (together.fingerprint, together.counts) == (alone.fingerprint, alone.counts)
    with pytest.raises(ValueError, match="none.txt: the file is empty"):
        prepare(path, write(tmp_path / "none.txt", ""), tags=alone.tags)


def die(*_):
    os._exit(9)


def test_a_worker_that_dies_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PARALLEL_BYTES", 0)
    monkeypatch.setattr(corpus, "encode", die)
    with pytest.raises(ValueError, match="died"):
        prepare(write(tmp_path / "a.txt", "\n\n".join(toy.stories(40, seed=9))))


def test_a_folder_of_short_files_equals_one_file(tmp_path, text_file):
    (folder := tmp_path / "folder").mkdir()
    with pytest.raises(ValueError, match="folder is empty"):
        prepare(folder)
    with pytest.raises(ValueError, match="gone.txt: no such file"):
        prepare(tmp_path / "gone.txt")
    write(folder / ".DS_Store", "\0")
    for i, story in enumerate(STORIES):
        write(folder / f"{i}.txt", story.replace(". ", ".\n" + "\n" * (i % 2)))
    assert prepare(folder).fingerprint == prepare(text_file).fingerprint
    assert prepare(folder).reports == ["60 stories, read as a story in each file"]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.csv", table(["id", "body"], ","), "no text or story column.*--column"),
        ("a.csv", table(["story", "text"], ","), "columns text and story.*--column"),
        ("a.csv", "id,text\n1,A dog, a cat.", "line 2.*3 cells"),
        ("a.csv", 'text\n"A dog.\nA cat.', "line 3"),
        ("a.json", '[{"text": "A dog."}', "not a JSON array"),
        ("a.json", '[{"text": "A dog."}, 3]', "element 2"),
        ("a.json", json.dumps(STORIES * 3), "save it as JSON lines"),
    ],
    ids=range(7),
)
def test_a_bad_table_or_array_is_named_with_its_cause(tmp_path, monkeypatch, name, contents, cause):
    monkeypatch.setattr(corpus, "MAX_ARRAY", 10_000)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        prepare(write(tmp_path / name, contents))


def test_flags_settle_what_is_ambiguous(tmp_path, text_file):
    gaps = write(
        tmp_path / "gaps.txt", "".join(s + "\n" * (1 + (i % 5 == 0)) for i, s in enumerate(STORIES))
    )
    assert "--layout lines" in prepare(gaps).reports[0]
    body = write(tmp_path / "body.csv", table(["text", "Body"], ";"))
    for text in (prepare(gaps, layout="lines"), prepare(body, column="body")):
        assert text.fingerprint == prepare(text_file).fingerprint and "warn" not in text.reports[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("emma", "few English"),
        ("从前有一只猫。", "few English"),
        ("Der Hund lief in den Wald und fand dort einen roten Ball.", "few English"),
        ("<p>The dog <b>was</b> in the park.</p>", "markup"),
    ],
)
def test_text_that_is_not_english_prose_gets_a_warning(tmp_path, text_file, line, cause):
    other = write(tmp_path / "other.txt", f"{line}\n" * 200)
    prose, warned = prepare(text_file, other).reports
    assert cause in warned and "warning" not in prose


def test_an_endless_passage_is_read_in_bounded_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_PASSAGE", 300)
    book = " ".join(STORIES)
    pieces = list(corpus.read_stories(corpus.Source([write(tmp_path / "book.txt", book)])))
    assert " ".join(pieces) == book and max(map(len, pieces)) <= 600


def test_a_batch_of_long_stories_has_fewer():
    lengths = np.array([512] * 20 + [100] * 44)
    batches = list(itertools.islice(data.batch_order(lengths, 16, seed=0), 6))
    assert max(len(b) * lengths[b].max() for b in batches) == 16 * data.WORDS_A_STORY
    assert set(np.concatenate(batches)) == set(range(64))


def test_a_book_is_cut_at_sentence_ends_and_nothing_is_lost(tmp_path):
    book = " ".join(toy.stories(200)) + " A dog" + " and a cat" * 40 + "."
    text = prepare(write(tmp_path / "book.txt", textwrap.fill(book)))
    pieces = every(text.train) + every(text.valid)
    assert all(len(p) <= data.MAX_WORDS and p[-2] in sfdiff.SENTENCE_ENDS for p in pieces)
    ids = sfdiff.Vocabulary(text.tags, ["noun"]).encode(sfdiff.tokenize(book)[1:])
    assert Counter(i for p in pieces for i in p if i not in (BEGIN, END, sfdiff.BREAK)) == Counter(
        ids
    )
    assert f"split {len(pieces) - 1} times between sentences and 2 times within" in str(text)


def test_words_get_their_tags(text_file):
    assert prepare(text_file).tags | {"The": "filler"} == toy.TAGS


def test_copies_of_a_validation_story_are_never_trained_on(tmp_path):
    text = prepare(write(tmp_path / "twice.txt", "\n\n".join(toy.stories(300) * 2)))
    assert 2 <= len(text.valid) < 40
    assert not set(map(tuple, every(text.valid))) & set(map(tuple, every(text.train)))


def test_the_cache_is_used_only_for_the_same_text_and_settings(text_file, monkeypatch):
    first = prepare(text_file)
    others = [prepare(text_file, tags=n) for n in (34, 35)]
    write(text_file, CLEAN.replace("dog", "cat"))  # the same size
    assert len({text.fingerprint for text in [first, *others, prepare(text_file)]}) == 4
    monkeypatch.setattr(corpus, "read_stories", lambda *_: pytest.fail("read again"))
    assert prepare(write(text_file, CLEAN)).fingerprint == first.fingerprint


def test_an_interrupted_preparation_does_not_count(tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt", "\n\n".join(toy.stories(50, seed=7)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(data, "cut", lambda *_: 1 / 0)
        prepare(path)
    assert len(prepare(path).train) + len(prepare(path).valid) == 50


def test_an_epoch_has_every_story_and_can_be_entered_anywhere(text_file):
    stories = prepare(text_file).train
    batches = list(itertools.islice(stories.batches(8, seed=1), 20))
    assert {tuple(s) for b in batches[:8] for s in b} == set(map(tuple, every(stories)))
    assert batches[:8] != batches[8:16]
    assert list(itertools.islice(stories.batches(8, seed=1, skip=11), 9)) == batches[11:]


def test_batches_keep_each_story_and_pin_only_true_words(model):
    for seed in range(30):
        batch = toy.batch(model, STORIES[:4], seed)
        pinned = batch.template.pinned
        assert ((pinned == 0) | (pinned == batch.scaffold)).all()
        for scaffold, pattern, story in zip(batch.keywords, batch.targets, STORIES, strict=False):
            keywords = iter(scaffold[1:])  # BEGIN is no target
            ids = [next(keywords) if i == sfdiff.BLANK else i for i in pattern]
            assert "".join(sfdiff.spell([model.vocabulary.words[i] for i in ids])) == story


def test_names_are_grouped_by_their_pronoun_and_unclear_ones_left_out(model):
    vocabulary = sfdiff.Vocabulary(toy.TAGS | dict.fromkeys(["He", "She", "she"], "pronoun"), ())
    text = "Tom lost. He lost. Mia said she lost. Lily lost. She saw Ben. He saw Ben. She lost."
    ids = np.array(vocabulary.encode(sfdiff.tokenize(text)))
    groups = [[vocabulary.words[i] for i in g] for g in data.name_groups(ids, vocabulary)]
    assert groups == [["Tom"], ["Lily", "Mia"]]
    assert data.name_groups(ids, model.vocabulary) == [[], []]  # it knows neither pronoun


def test_renaming_keeps_characters_apart_and_in_their_group():
    groups, story = [list(range(100, 150)), [200, 201]], [100, 7, 101, 200, 100, 300]
    renamed = data.rename([story] * 300, groups, [0])
    for first, word, second, third, first_again, unlisted in renamed:
        assert first == first_again != second and (word, unlisted) == (7, 300)
        assert {first, second} <= set(groups[0]) and third in groups[1]
    assert 70 < sum(new != story for new in renamed) < 130
    assert data.rename([story], [[], []], [0]) == [story]


def test_training_pretends_every_kind_of_request(model):
    template = toy.batch(model, STORIES * 4).template
    has_pattern = (template.gaps[:, 6:] != 0).any((1, 2))
    has_ending, has_wanted = (template.pinned == END).any(1), template.wanted.any(1)
    for kind in (has_pattern, has_ending, has_wanted & ~has_ending, ~template.pinned[:, 1:].any(1)):
        assert 0.05 < kind.float().mean() < 0.5


def test_many_pretended_prompts_are_whole_sentences_and_few_the_whole_story(model):
    words = sfdiff.tokenize("The dog ran to the box and saw a cat. " * 3)
    ids, rng = np.array([*model.vocabulary.encode(words), END]), np.random.default_rng(0)
    lengths = [data.pretend_request(ids, model.vocabulary, rng).prompt_length for _ in range(2000)]
    is_whole = [words[length - 1] == "." for length in lengths if length > 1]
    assert 0.5 < np.mean(is_whole) < 0.8
    assert lengths.count(len(words)) < 15  # by chance alone


@pytest.mark.parametrize(("size", "width"), [(14, 64), (1100, 16)])
def test_every_word_gets_a_vector_of_its_own_even_from_the_shortest_text(size, width):
    torch.manual_seed(0)
    vectors = data.word_vectors(np.array([sfdiff.BEGIN, 13, sfdiff.END], np.uint16), size, width)
    torch.testing.assert_close(vectors.square().mean(1), torch.ones(size))
    assert len(vectors.round(decimals=2).unique(dim=0)) == size
