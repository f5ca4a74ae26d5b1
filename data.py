"""From text files to training batches: download, read, tag, cache, batch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import http.client
import itertools
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import urllib.request
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

import sfdiff
from sfdiff import BEGIN, BREAK, END, PAD, SENTENCE_ENDS, UNK, Batch, Config, Vocabulary

if TYPE_CHECKING:
    from nltk.tag import PerceptronTagger

__all__: list[str] = []

URL = (
    "https://huggingface.co/datasets/roneneldan/TinyStories/resolve/"
    "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/TinyStoriesV2-GPT4-train.txt"
)
SIZE = 2_227_753_162
SHA256 = "6418d412de72888f52b5142c761ac21a582f7d1166f0bfbdb5f03ccfdec90443"

SEPARATOR = "<|endoftext|>"
MAX_WORDS = 512  # longer stories are split
MIN_WORDS = 100  # a smaller file is refused
PARALLEL_BYTES = 50_000_000  # more text than this is encoded on up to 8 cores
CACHE_VERSION = 1  # raise it when the same text would be prepared differently


def log(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def cache_folder() -> Path:
    folder = Path(os.environ.get("SFDIFF_CACHE", "~/.cache/sfdiff")).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


# ------------------------------------------------------------------------------------------------
# Download


def download(wanted: int, url: str = URL, size: int = SIZE, sha256: str = SHA256) -> Path:
    """Fetch the whole stories in the first `wanted` bytes. Only a full file has a checksum."""
    wanted = min(wanted, size)
    path = cache_folder() / f"tinystories-{wanted}.txt"
    if path.exists():
        return path
    digest = hashlib.sha256()
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            with (
                urllib.request.urlopen(url, timeout=30) as response,
                partial.open("w+b") as file,
                tqdm(total=wanted, desc="downloading", unit="B", unit_scale=True) as bar,
            ):
                while chunk := response.read(min(1 << 20, wanted - file.tell())):
                    digest.update(chunk)
                    bar.update(file.write(chunk))
                if file.tell() < wanted:
                    raise OSError("the connection was cut")
                if wanted == size and digest.hexdigest() != sha256:
                    raise OSError("wrong checksum")
                tail = file.seek(max(0, wanted - (1 << 20)))  # even the full file ends mid-story
                file.truncate(tail + file.read().rindex(SEPARATOR.encode()))
            partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ValueError(
            f"could not download TinyStories ({error}); train on a local file with --data FILE"
        ) from error
    return path


# ------------------------------------------------------------------------------------------------
# Reading


def passages(path: Path) -> Iterator[str]:
    """A file's stories: JSON lines, or text between separators, or else between blank lines."""
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(1 << 20)
        file.seek(0)
        if "\0" in head:
            raise UnicodeError
        if head.lstrip().startswith("{") or path.suffix.lower() in (".jsonl", ".json"):
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line)["text"].replace(SEPARATOR, " ") if line.strip() else ""
                except (ValueError, LookupError, TypeError, AttributeError):
                    message = f'{path}: line {number} is not a JSON object with a "text" string'
                    raise ValueError(message) from None
            return
        separator = re.compile(re.escape(SEPARATOR), re.IGNORECASE)
        if not separator.search(head):
            separator = re.compile(r"^\s*\n")
        lines: list[str] = []
        for line in file:
            *endings, rest = separator.split(line)
            for ending in endings:
                yield "".join(lines) + ending
                lines = []
            lines.append(rest)
        yield "".join(lines)


def read_stories(paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        words = 0
        try:
            for passage in passages(path):
                # Some TinyStories have quote marks that were decoded in the wrong code page.
                story = sfdiff.normalise(re.sub("â€[œ\x9d]?", '"', passage.replace("â€™", "'")))
                if story:
                    words += story.count(" ") + 1
                    yield story
        except UnicodeError:
            raise ValueError(
                f"{path}: not UTF-8 text, or it has NUL bytes; save it as UTF-8"
            ) from None
        if words < MIN_WORDS:
            cause = f"too small: {words} words, and {MIN_WORDS} are needed" if words else "empty"
            raise ValueError(f"{path}: the file is {cause}")


def cut(ids: list[int], counts: Counter[str]) -> list[list[int]]:
    """A story as pieces that fit the model, each from BEGIN to END. Counts what it had to split."""
    pieces, sentence = [[BEGIN]], []
    for i, word in enumerate(ids[1:], 2):
        sentence.append(word)
        if word not in SENTENCE_ENDS and i < len(ids):
            if len(sentence) < sfdiff.MAX_SENTENCE:
                continue
            sentence.append(BREAK)
            counts["sentence splits"] += 1
        if len(pieces[-1]) + len(sentence) >= MAX_WORDS:
            pieces.append([BEGIN])
            counts["story splits"] += 1
        pieces[-1] += sentence
        sentence = []
    return [[*piece, END] for piece in pieces]


# ------------------------------------------------------------------------------------------------
# Tagging (§3.1)

PENN_TAGS = {"NN": "noun", "VB": "verb", "JJ": "adj", "RB": "adv"}
PRONOUNS = {"He", "She", "They", "It", "We", "You", "I", "he", "she", "they", "we"}
AUXILIARIES = re.compile(
    r"(?i)am|is|are|was|were|be|been|being|has|have|had|do|does|did|not|\w+'\w+"
)


def load_tagger() -> PerceptronTagger:
    import nltk  # slow to import, and needed only for new text

    package = "averaged_perceptron_tagger_eng"
    try:
        try:
            nltk.data.find(f"taggers/{package}/")
        except LookupError:
            log("downloading NLTK's tagger")
            nltk.download(package, quiet=True, raise_on_error=True)
        return nltk.tag.PerceptronTagger()
    except (OSError, ValueError, LookupError) as error:
        cause = " ".join(str(error).replace("*", "").split())[:160]
        raise ValueError(
            f"could not load NLTK's {package} ({cause}); point NLTK_DATA at a copy of it, "
            "or behind a proxy set NLTK_ALLOW_PROXIED_URLOPEN=1"
        ) from error


def tag_words(stories: Sequence[str], size: int) -> dict[str, str]:
    """The commonest words, each with the tag that NLTK most often gives it."""
    tagger = load_tagger()
    counts = Counter(word for story in stories for word in sfdiff.tokenize(story))
    named = Counter(name for story in stories for name in re.findall(r" named (\w+)", story))
    common = [w for w, _ in counts.most_common() if w not in sfdiff.RESERVED and w.isprintable()]
    needed = dict.fromkeys(common[: size - len(sfdiff.RESERVED)], 15)  # votes still to collect
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for story in tqdm(stories, desc="tagging", unit=" stories", leave=False):
        for sentence in re.split(r"(?<=[.!?]) ", story):
            words = [w for w in sfdiff.tokenize(sentence) if w not in ("<begin>", "<space>")]
            if any(needed.get(word, 0) > 0 for word in words):  # the tagger is slow
                for word, tag in tagger.tag([sfdiff.normalise(word) for word in words]):
                    votes[word][PENN_TAGS.get(tag[:2], "filler")] += 1
                    if word in needed:
                        needed[word] -= 1

    def tag_of(word: str) -> str:
        if word in PRONOUNS:
            return "pronoun"
        if not word[0].isalpha() or AUXILIARIES.fullmatch(word):
            return "filler"
        if word.istitle() and named[word] > counts[word] / 100:
            return "name"
        ballot = votes[word.lower()] or votes[word]  # capitals make the tagger see nouns
        return max(ballot, key=ballot.__getitem__, default="filler")

    return {word: tag_of(word) for word in needed}


# ------------------------------------------------------------------------------------------------
# The cache


class Stories:
    """Stories as ids, in one file that stays on disk."""

    def __init__(self, path: Path):
        self.ids = np.memmap(path.with_suffix(".ids"), np.uint16, "r")
        self.lengths = np.fromfile(path.with_suffix(".lengths"), np.uint16).astype(np.int64)
        self.ends = self.lengths.cumsum()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, i: int) -> list[int]:
        return self.ids[self.ends[i] - self.lengths[i] : self.ends[i]].tolist()


class Corpus:
    def __init__(self, folder: Path):
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self.tags: dict[str, str] = about["tags"]
        self.counts: Counter[str] = Counter(about["counts"])
        self.fingerprint: str = about["fingerprint"]  # of the ids, whatever file they came from
        self.train, self.valid = Stories(folder / "train"), Stories(folder / "valid")

    def __str__(self) -> str:
        counts = self.counts
        return (
            f"{len(self.train):,} training and {len(self.valid):,} validation stories; "
            f"the vocabulary covers {1 - counts['unknown'] / counts['words']:.1%} of "
            f"{counts['words']:,} words; overlong text was split {counts['story splits']:,} times "
            f"between sentences and {counts['sentence splits']:,} times within one"
        )


def encode(vocabulary: Vocabulary, story: str) -> tuple[list[bytes], dict[str, int]]:
    """The ids of each piece of a story, and what `Corpus` reports about it."""
    ids = vocabulary.encode(sfdiff.tokenize(story))
    counts = Counter({"words": len(ids) - 1, "unknown": ids.count(UNK)})
    return [np.array(piece, np.uint16).tobytes() for piece in cut(ids, counts)], dict(counts)


def encode_all(
    paths: Sequence[Path], vocabulary: Vocabulary
) -> Iterator[tuple[list[bytes], dict[str, int]]]:
    """`encode` every story, in order."""
    work, stories = functools.partial(encode, vocabulary), read_stories(paths)
    if sum(path.stat().st_size for path in paths) <= PARALLEL_BYTES:
        yield from map(work, stories)
        return
    ignore_ctrl_c = signal.signal, (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.Pool(min(8, os.cpu_count() or 1), *ignore_ctrl_c) as pool:
        yield from pool.imap(work, stories, chunksize=1000)


def labelled_pieces(
    paths: Sequence[Path], vocabulary: Vocabulary, counts: Counter[str]
) -> Iterator[tuple[bytes, str]]:
    """Yield (ids, "train" or "valid"). A checksum decides, so copies land on the same side."""
    encoded, held_out = encode_all(paths, vocabulary), None
    for pieces, story_counts in tqdm(encoded, "preparing", unit=" stories", leave=False):
        counts.update(story_counts)
        for raw in pieces:
            bucket = zlib.crc32(raw) % 50
            held_out = bucket if held_out is None else held_out  # a bucket that is never empty
            yield raw, "valid" if bucket == held_out else "train"


def write_corpus(paths: Sequence[Path], vocabulary: Vocabulary, folder: Path) -> None:
    counts: Counter[str] = Counter()
    digest = hashlib.sha256(json.dumps(vocabulary.words).encode())
    with contextlib.ExitStack() as stack:
        names = ["train.ids", "train.lengths", "valid.ids", "valid.lengths"]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for raw, side in labelled_pieces(paths, vocabulary, counts):
            digest.update(raw)
            counts[side] += 1
            files[f"{side}.ids"].write(raw)
            files[f"{side}.lengths"].write(np.uint16(len(raw) // 2).tobytes())
    if not counts["train"]:
        raise ValueError(f"{paths[0]}: too small: no story is left after holding one out")
    about = {"tags": vocabulary.tags, "counts": counts, "fingerprint": digest.hexdigest()}
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")


def prepare(
    paths: Sequence[Path], keyword_tags: Sequence[str], tags: dict[str, str] | int
) -> Corpus:
    """Encode the files once. `tags` is the vocabulary to use, or the size of one to make."""
    key = hashlib.sha256(json.dumps([CACHE_VERSION, keyword_tags, tags]).encode())
    for path in paths:
        if not path.is_file():
            raise ValueError(
                f"{path}: {'a folder, not a file' if path.is_dir() else 'no such file'}"
            )
        key.update(f"{path.suffix} {path.stat().st_size}".encode())
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                key.update(chunk)
    folder = cache_folder() / key.hexdigest()[:24]
    if not folder.exists():
        if isinstance(tags, int):
            stride = 1 + sum(path.stat().st_size for path in paths) // 30_000_000
            tags = tag_words(list(itertools.islice(read_stories(paths), 0, None, stride)), tags)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch) / "corpus"  # it gets its real name only when it is whole
            partial.mkdir()
            write_corpus(paths, Vocabulary(tags, keyword_tags), partial)
            if not folder.exists():
                partial.rename(folder)
    return Corpus(folder)


def log_prior(stories: Stories, vocabulary: Vocabulary, config: Config) -> torch.Tensor:
    """Roughly log p(word) in a slot. The network learns to correct it."""
    counts = 1.0 + np.bincount(stories.ids[:10_000_000], minlength=len(vocabulary.words))
    counts[END] *= config.block / 2  # END fills the rest of the last block
    counts *= np.where(vocabulary.is_keyword, 1, np.where(vocabulary.is_content, 0.05, 1e-4))
    return torch.from_numpy(np.log(counts / counts.sum())).float()


# ------------------------------------------------------------------------------------------------
# Batches


def batch_order(stories: Stories, size: int, seed: int, skip: int = 0) -> Iterator[list[list[int]]]:
    """Endless batches of stories of similar length, the same for the same seed."""
    first_epoch, skip = divmod(skip, -(-len(stories) // size))
    for epoch in itertools.count(first_epoch):
        rng = np.random.default_rng([seed, epoch])
        order = np.argsort(stories.lengths * rng.uniform(0.9, 1.1, len(stories)))
        for start in rng.permutation(range(0, len(order), size))[skip:]:
            yield [stories[i] for i in order.take(range(start, start + size), mode="wrap")]
        skip = 0


def pad_words(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    """(B, T) with T a multiple of 16: a CPU prepares a matrix product anew for each new shape."""
    longest = max(map(len, rows))
    return sfdiff.pad(rows, longest + -longest % 16)


class Given(NamedTuple):
    """The part of a training story that we pretend a user gave. The arrays are over its words."""

    prompt_length: int
    pattern_length: int  # with the prompt, whose pattern is known too
    is_slot: np.ndarray
    is_pinned: np.ndarray
    wanted: list[int]


def pretend(ids: np.ndarray, vocabulary: Vocabulary, rng: np.random.Generator) -> Given:
    """Half of all stories get a prompt, most often short. Some get a pattern or wanted keywords."""
    index, has_prompt, kind = np.arange(len(ids)), rng.random() < 0.5, rng.random()
    prompt_length = pattern_length = 1 + has_prompt * int((len(ids) - 1) * rng.random() ** 4)
    is_slot, is_pinned = np.array([vocabulary.is_keyword[i] for i in ids]), index < prompt_length
    # A user may ask for a content word of any class, or an unknown one, so any may take a slot.
    is_content = np.array([vocabulary.is_content[i] for i in ids]) | (ids == UNK)
    wanted = index[:0]
    if kind < 0.25:
        pattern_length = min(len(ids) - 1, prompt_length + int(rng.integers(5, 100)))
        in_pattern = ~is_pinned & (index < pattern_length)
        slot_share, typed_share = rng.random(), max(0, rng.uniform(-0.5, 0.5))
        is_slot |= in_pattern & is_content & (rng.random(len(ids)) < slot_share)
        is_pinned |= in_pattern & (~is_content | (rng.random(len(ids)) < typed_share))
    elif kind < 0.45:
        wanted = rng.permutation(index[is_content & ~is_pinned])[: rng.integers(1, 7)]
        is_slot[wanted] = is_pinned[wanted] = True
    return Given(prompt_length, pattern_length, is_slot, is_pinned, ids[wanted].tolist())


def make_batch(
    stories: Sequence[list[int]], vocabulary: Vocabulary, config: Config, seed: Sequence[int]
) -> Batch:
    rng, rows = np.random.default_rng(seed), []
    for story in stories:
        given = pretend(np.array(story), vocabulary, rng)
        scaffold, pattern = sfdiff.split(story, given.is_slot.tolist())
        scaffold += [END] * (-len(scaffold) % config.block)
        pinned = np.where(given.is_pinned, story, PAD)[given.is_slot].tolist()
        shown = pattern[: given.pattern_length]
        rows.append((scaffold, pattern, pinned, shown, given.wanted, given.prompt_length))

    scaffolds, patterns, pins, shown_patterns, wanted, prompt_lengths = zip(*rows, strict=True)
    scaffold_ids, pattern_ids = sfdiff.pad(scaffolds), pad_words(patterns)  # (B, K), (B, T)
    slots = scaffold_ids.shape[1]
    gaps = torch.stack([sfdiff.gaps_of(pattern, slots) for pattern in shown_patterns])
    template = sfdiff.Template(sfdiff.pad(pins, slots), gaps, sfdiff.pad(wanted, sfdiff.MAX_WANTED))
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
    noise = sfdiff.draw_noise(len(rows), slots, config, generator)
    is_blank = pattern_ids == sfdiff.BLANK
    inputs = sfdiff.filler_inputs(pad_words(stories), is_blank, torch.tensor(prompt_lengths))
    return Batch(scaffold_ids, pattern_ids, template, noise, inputs)
