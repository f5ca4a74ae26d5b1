"""Own text: reading, tagging, splitting, the cache and batches."""

import itertools
import json
import textwrap
from collections import Counter

import pytest
import toy

import data
import sfdiff
from sfdiff import BEGIN, END

STORIES = toy.stories(60)
CLEAN = "\n<|endoftext|>\n".join(STORIES) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": story}) + "\n" for story in STORIES)
AS_SAVED = {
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


def prepare(*paths):
    return data.prepare(paths, ("noun",), 100)


def write(path, text):
    path.write_bytes(text.encode())
    return path


def every(stories):
    return [stories[i] for i in range(len(stories))]


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them_equal_the_clean_file(tmp_path, text_file, name):
    corpus = prepare(write(tmp_path / name, AS_SAVED[name]))
    assert corpus.fingerprint == prepare(text_file).fingerprint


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
        (JSONL.encode() + b'{"story": "A dog."}', "line 61"),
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
    monkeypatch.setattr(data, "PARALLEL_BYTES", 0)
    together = data.prepare([path], ("noun",), alone.tags)
    assert (together.fingerprint, together.counts) == (alone.fingerprint, alone.counts)
    with pytest.raises(ValueError, match="none.txt: the file is empty"):
        data.prepare([path, write(tmp_path / "none.txt", "")], ("noun",), alone.tags)


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(ValueError, match="a folder"):
        prepare(tmp_path)
    with pytest.raises(ValueError, match="gone.txt: no such file"):
        prepare(tmp_path / "gone.txt")


def test_a_book_is_cut_at_sentence_ends_and_nothing_is_lost(tmp_path):
    book = " ".join(toy.stories(200)) + " A dog" + " and a cat" * 40 + "."
    corpus = prepare(write(tmp_path / "book.txt", textwrap.fill(book)))
    pieces = every(corpus.train) + every(corpus.valid)
    assert all(len(p) <= data.MAX_WORDS and p[-2] in sfdiff.SENTENCE_ENDS for p in pieces)
    ids = sfdiff.Vocabulary(corpus.tags, ["noun"]).encode(sfdiff.tokenize(book)[1:])
    assert Counter(i for p in pieces for i in p if i not in (BEGIN, END, sfdiff.BREAK)) == Counter(
        ids
    )
    assert f"split {len(pieces) - 1} times between sentences and 2 times within" in str(corpus)


def test_words_get_their_tags(text_file):
    assert prepare(text_file).tags | {"The": "filler"} == toy.TAGS


def test_copies_of_a_validation_story_are_never_trained_on(tmp_path):
    corpus = prepare(write(tmp_path / "twice.txt", "\n\n".join(toy.stories(300) * 2)))
    assert 2 <= len(corpus.valid) < 40
    assert not set(map(tuple, every(corpus.valid))) & set(map(tuple, every(corpus.train)))


def test_the_cache_is_used_only_for_the_same_text_and_settings(text_file, monkeypatch):
    first = prepare(text_file)
    others = [data.prepare([text_file], *rest) for rest in [(("verb",), 100), (("noun",), 35)]]
    write(text_file, CLEAN.replace("dog", "cat"))  # the same size
    assert len({corpus.fingerprint for corpus in [first, *others, prepare(text_file)]}) == 4
    monkeypatch.setattr(data, "read_stories", lambda _: pytest.fail("read again"))
    assert prepare(write(text_file, CLEAN)).fingerprint == first.fingerprint


def test_an_interrupted_preparation_does_not_count(tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt", "\n\n".join(toy.stories(50, seed=7)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(data, "cut", lambda *_: 1 / 0)
        prepare(path)
    assert len(prepare(path).train) + len(prepare(path).valid) == 50


def test_an_epoch_has_every_story_and_can_be_entered_anywhere(text_file):
    stories = prepare(text_file).train
    batches = list(itertools.islice(data.batch_order(stories, 8, seed=1), 20))
    assert {tuple(s) for b in batches[:8] for s in b} == set(map(tuple, every(stories)))
    assert batches[:8] != batches[8:16]
    assert list(itertools.islice(data.batch_order(stories, 8, seed=1, skip=11), 9)) == batches[11:]


def test_batches_keep_each_story_and_pin_only_true_words(model):
    for seed in range(30):
        batch = toy.batch(model, STORIES[:4], seed)
        pinned = batch.template.pinned
        assert ((pinned == 0) | (pinned == batch.scaffold)).all()
        for scaffold, pattern, story in zip(batch.scaffold, batch.pattern, STORIES, strict=False):
            parts = ([model.vocabulary.words[i] for i in part] for part in (scaffold, pattern))
            assert "".join(sfdiff.spell(sfdiff.merge(*parts))) == story
