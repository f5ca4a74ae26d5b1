"""Plumbing: the terminal, safe files, the download, reading stories, and the cache."""

from __future__ import annotations

import argparse
import collections
import contextlib
import csv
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
import time
import urllib.error
import urllib.request
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TextIO

import numpy as np
import torch
from tqdm import tqdm

import sfdiff

if TYPE_CHECKING or not __package__:
    import data
else:  # installed, this file is sfdiff.corpus
    from . import data

__all__: list[str] = []

# ------------------------------------------------------------------------------------------------
# The terminal


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, defuse(f"error: {message}\n", sys.stderr))  # one line, without the usage


def defuse(text: str, stream: TextIO) -> str:
    """On a terminal, show control characters as text. In a pipe, change nothing."""
    escaped = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    return escaped if stream.isatty() else text


def log(message: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have been closed
        tqdm.write(defuse(message, sys.stderr), file=sys.stderr)


def is_out_of_memory(error: Exception) -> bool:
    is_cpus = isinstance(error, RuntimeError) and re.search("allocate memory|bad_alloc", str(error))
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or bool(is_cpus)


@contextlib.contextmanager
def on_signals(handler: Any) -> Iterator[None]:
    """Handle Ctrl-C, `kill`, and the terminal's closing, unless `nohup` says to ignore that."""
    names = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append(signal.SIGHUP)
    before = {name: signal.signal(name, handler) for name in names}
    try:
        yield
    finally:
        for name, old in before.items():
            signal.signal(name, old)


@contextlib.contextmanager
def one_line_errors(memory_hint: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as in `| head`
        os._exit(0)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(f"error: out of memory; {memory_hint}")
        if isinstance(error, (ValueError, OSError)):
            sys.exit(defuse(f"error: {error}", sys.stderr))
        raise


# ------------------------------------------------------------------------------------------------
# Safe files


def save(contents: dict[str, Any], path: Path) -> None:
    """The old file stays whole until the new one is."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps the system's error in its own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise ValueError(f"could not write {path} ({cause}); the old one is kept") from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make sure that we can write in a folder, and that no other run does until we end or die."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            cause = "it is a file" if folder.is_file() else error.strerror
            raise ValueError(f"cannot write in {folder}: {cause}") from error
        try:
            if sys.platform == "win32":
                stack.callback(
                    os.close, os.open(folder / "lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                )
            else:
                import fcntl

                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileExistsError):
            raise ValueError(f"{folder} is in use by another run") from None
        yield


def cache_folder() -> Path:
    folder = Path(os.environ.get("SFDIFF_CACHE", "~/.cache/sfdiff")).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def chunks(path: Path, limit: int = sys.maxsize) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(min(1 << 20, limit - file.tell())):
            yield chunk


def checksum(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for chunk in itertools.chain.from_iterable(map(chunks, paths)):
        digest.update(chunk)
    return digest.hexdigest()


# ------------------------------------------------------------------------------------------------
# Downloads

FILE = (
    "datasets/roneneldan/TinyStories/resolve/"
    "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/TinyStoriesV2-GPT4-train.txt"
)
SIZE = 2_227_753_162
SHA256 = "6418d412de72888f52b5142c761ac21a582f7d1166f0bfbdb5f03ccfdec90443"
PAUSES = (0, 1, 2, 4, 8)  # seconds before each try. Progress starts the count afresh


def fetch(url: str, partial: Path, wanted: int) -> None:
    """Add to the file until it has `wanted` bytes, through dropped connections."""
    with partial.open("ab") as file, tqdm(total=wanted, unit="B", unit_scale=True) as bar:
        failures, furthest = 0, file.tell()
        while file.tell() < wanted:
            time.sleep(PAUSES[failures])
            request = urllib.request.Request(url, headers={"Range": f"bytes={file.tell()}-"})
            try:
                with urllib.request.urlopen(request, timeout=30) as response:
                    if response.status != 206:  # this server sends it all again
                        file.truncate(file.seek(0))
                    while file.tell() < wanted:
                        if not file.write(response.read(min(1 << 16, wanted - file.tell()))):
                            raise OSError("the connection was cut")
                        bar.update(file.tell() - bar.n)
            except (OSError, http.client.HTTPException) as error:
                failures = 0 if file.tell() > furthest else failures + 1
                furthest = max(furthest, file.tell())
                if failures == len(PAUSES) or getattr(error, "code", 0) in (401, 403, 404):
                    raise


def download(wanted: int) -> Path:
    """The whole stories in TinyStories' first `wanted` bytes. Only the full file has a checksum."""
    wanted, folder = min(wanted, SIZE), cache_folder()
    path, partial = folder / f"tinystories-{wanted}.txt", folder / "tinystories.part"
    if path.exists():
        return path
    log("downloading TinyStories")
    url = f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{FILE}"
    with claim(folder):
        partial.touch()  # it and every finished download are starts of the same file
        longest = max([partial, *folder.glob("tinystories-*.txt")], key=lambda p: p.stat().st_size)
        if longest != partial:
            with partial.open("wb") as file:
                file.writelines(chunks(longest, wanted))
        try:
            fetch(url, partial, wanted)
        except (OSError, http.client.HTTPException) as error:
            advice = "run again to go on, or train on a local file with --data FILE"
            raise ValueError(f"could not download TinyStories ({error}); {advice}") from error
        with partial.open("r+b") as file:
            tail = file.seek(max(0, wanted - (1 << 20)))  # even the full file ends mid-story
            end = file.read(wanted - tail).rfind(b"<|endoftext|>")
        if end < 0 or (wanted == SIZE and checksum([partial]) != SHA256):
            partial.unlink()
            raise ValueError(f"{url} has the wrong checksum or contents; use --data FILE")
        if partial.stat().st_size > wanted:  # a larger download is under way, and stays
            with (partial := path.with_suffix(".cut")).open("wb") as file:
                file.writelines(chunks(longest, wanted))
        os.truncate(partial, tail + end)
        return partial.replace(path)


def load_tagger() -> Any:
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


# ------------------------------------------------------------------------------------------------
# Reading

MARK = re.compile(r"<\|(?:end|start)oftext\|>", re.IGNORECASE)
SEPARATORS = {"marks": MARK.pattern, "lines": r"\n", "paragraphs": r"\n\s*\n", "whole": r"(?!)"}
LAYOUTS = {
    "marks": "text between <|endoftext|> marks",
    "lines": "a story on each line",
    "paragraphs": "text between blank lines",
    "whole": "a story in each file",
    "table": "a table with a header",
    "jsonl": "JSON lines",
    "json": "a JSON array",
}
HEAD = 1 << 20  # characters that decide a file's layout
MAX_PASSAGE = 100_000  # a longer run of text is cut at a sentence's end as it is read
MAX_ARRAY = 200_000_000  # bytes of a JSON array, which has to be read whole
MAX_WHOLE = 20_000  # characters of a folder's file that is taken for one story
MIN_WORDS = 100  # of the whole corpus
ENGLISH = re.compile("the|a|and|to|of|was|is|in|it|he|she|they|that|with|i|you|for|on|had|his|her")


class Source(NamedTuple):
    """Files and folders, and how to read them if that is not to be detected."""

    paths: Sequence[Path]
    layout: str | None = None
    column: str | None = None


def files_in(path: Path) -> list[Path]:
    """A file, or a folder's files that are not hidden, with 2.txt before 10.txt."""
    found = [
        p for p in path.rglob("*") if not re.search(r"(^|/)\.", p.relative_to(path).as_posix())
    ]
    files = [p for p in [path, *found] if p.is_file()]
    if not files:
        raise ValueError(f"{path}: {'the folder is empty' if path.is_dir() else 'no such file'}")
    return sorted(files, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.as_posix()))


def story_fields(names: Iterable[str], column: str | None) -> list[str]:
    wanted = [column.lower()] if column else ["text", "story"]
    return [name for want in wanted for name in names if name.strip().lower() == want]


def delimiter_of(head: str, column: str | None) -> str | None:
    """The one under which the first line names a column of stories."""
    line = [head.lstrip().partition("\n")[0][:10_000]]
    return next(
        (d for d in "\t;," if story_fields(next(csv.reader(line, delimiter=d), []), column)), None
    )


def layout_of(path: Path, head: str, column: str | None, in_folder: bool) -> tuple[str, str]:
    """A file's layout, and the doubt about it if there is one."""
    suffix, text = path.suffix.lower(), head.strip()
    if re.match(r"\[\s*\{", text) or (suffix == ".json" and text.startswith("[")):
        return "json", ""
    if text.startswith("{") or suffix in (".jsonl", ".json"):
        return "jsonl", ""
    has_header = delimiter_of(text, column) and re.match(r'.*[\t;,]|\w+\n"', text)  # not a title
    if has_header or suffix in (".csv", ".tsv"):
        return "table", ""
    if MARK.search(text):
        return "marks", ""
    if in_folder and len(text) <= MAX_WHOLE:
        return "whole", ""
    lines = [line for line in text.split("\n") if line.strip()]
    ended = sum(line.rstrip().rstrip("\"'”’)").endswith((*".!?…",)) for line in lines)
    paragraphs = len(re.findall(SEPARATORS["paragraphs"], text)) + 1
    if delimiter_of(text, column):
        return "paragraphs", "its first line may be a header: if so, add --layout table"
    if paragraphs == 1 and ended >= 0.9 * (len(lines) - (len(head) == HEAD)):
        return "lines", ""
    if ended >= 0.6 * len(lines) and len(lines) > 1.5 * paragraphs:
        return "paragraphs", "most lines end a sentence: if each is a story, add --layout lines"
    return "paragraphs", ""


def between(file: TextIO, separator: str) -> Iterator[str]:
    rest = ""
    while chunk := file.read(MAX_PASSAGE):
        *passages, rest = re.split(separator, rest + chunk, flags=re.IGNORECASE)
        yield from passages
        if len(rest) > MAX_PASSAGE:
            ends = re.search(r"(?s).*[.!?]\s|.*\s|.*", rest[:MAX_PASSAGE])
            yield rest[: (end := ends.end() if ends else MAX_PASSAGE)]
            rest = rest[end:]
    yield rest


def table_cells(file: TextIO, head: str, column: str | None) -> Iterator[str]:
    if not (delimiter := delimiter_of(head, column)):
        missing = f"no {column or 'text or story'} column in its first line"
        raise ValueError(f"{missing}; name one with --column, or without a header set --layout")
    csv.field_size_limit(10 * HEAD)
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows)
        name, *others = story_fields(header, column)
        if others:
            raise ValueError(f"it has the columns {name} and {others[0]}; choose with --column")
        for row in rows:
            if "".join(row[len(header) :]).strip() or len(row) <= header.index(name):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            yield row[header.index(name)]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not a row of the table ({error})") from None


def json_fields(file: TextIO, is_array: bool, column: str | None) -> Iterator[str]:
    if is_array and os.fstat(file.fileno()).st_size > MAX_ARRAY:
        raise ValueError(f"a JSON array may have {MAX_ARRAY // 10**6} MB; save it as JSON lines")
    for number, item in enumerate(json.load(file) if is_array else file, 1):
        try:
            item = item if is_array else json.loads(item.strip() or '""')
            yield (item if isinstance(item, str) else item[story_fields(item, column)[0]]) + ""
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(
                f"{'element' if is_array else 'line'} {number} is not a JSON object with a "
                f"{column or 'text or story'} string; name another field with --column"
            ) from None


def read_file(path: Path, source: Source, in_folder: bool, notes: set[str]) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = file.read(HEAD)
            file.seek(0)
            if "\0" in head:
                raise UnicodeError
            detected = layout_of(path, head, source.column, in_folder)
            layout, doubt = (source.layout, "") if source.layout else detected
            notes.add(LAYOUTS[layout] + f" (warning: {doubt})" * bool(doubt))
            if layout in SEPARATORS:
                passages = between(file, SEPARATORS[layout])
            elif layout == "table":
                passages = table_cells(file, head, source.column)
            else:
                passages = json_fields(file, layout == "json", source.column)
            for passage in passages:
                # Some TinyStories have quote marks that were decoded in the wrong code page.
                passage = re.sub("â€[œ\x9d]?", '"', MARK.sub(" ", passage).replace("â€™", "'"))
                if story := sfdiff.normalise(passage):
                    yield story
    except UnicodeError:
        raise ValueError(f"{path}: not UTF-8 text, or it has NUL bytes; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: not a JSON array ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def not_prose(text: str) -> str:
    """Why the tagger could not split this text into keywords and fillers, if it could not."""
    words = [word.lower() for word in sfdiff.tokenize(text) if word not in sfdiff.UNPRINTED]
    if sum(word in set("<>{}[]=/\\#*|_") for word in words) > 0.05 * len(words):
        return "much of it is markup or code, which will be learned as words"
    if sum(bool(ENGLISH.fullmatch(word)) for word in words) < 0.1 * len(words):
        return "it has few English filler words, like a list or another language"
    return ""


def read_stories(source: Source, reports: list[str] | None = None) -> Iterator[str]:
    """Every story. `reports` gets a line for each input that says how it was read."""
    words = 0
    for path in source.paths:
        notes: set[str] = set()
        count, start = 0, ""
        for file in files_in(path):
            for story in read_file(file, source, path.is_dir(), notes):
                count, words = count + 1, words + story.count(" ") + 1
                start += f"{story[:MAX_PASSAGE]} " if len(start) < MAX_PASSAGE else ""
                yield story
        if not count:
            raise ValueError(f"{path}: the {'folder' if path.is_dir() else 'file'} is empty")
        cause = not_prose(start)
        warning = f"; warning: {cause}, so it cannot be split well" * bool(cause)
        if reports is not None:
            reports.append(f"{count:,} stories, read as {' and '.join(sorted(notes))}{warning}")
    if words < MIN_WORDS:
        need = f"{words} words in all, and {MIN_WORDS} are needed"
        raise ValueError(f"{source.paths[-1]}: too small: {need}{warning}")


# ------------------------------------------------------------------------------------------------
# The cache

CACHE_VERSION = 2  # raise it when the same text would be prepared differently
PARALLEL_BYTES = 50_000_000  # more text than this is encoded on up to 8 cores
Encoded = tuple[list[bytes], Counter[str]]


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

    def batches(self, size: int, seed: int, **order: int) -> Iterator[list[list[int]]]:
        for indices in data.batch_order(self.lengths, size, seed, **order):
            yield [self[i] for i in indices]


class Corpus:
    def __init__(self, folder: Path):
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self.tags: dict[str, str] = about["tags"]
        self.counts: Counter[str] = Counter(about["counts"])
        self.reports: list[str] = about["reports"]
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


def encode(vocabulary: sfdiff.Vocabulary, stories: list[str]) -> Encoded:
    """The ids of each piece of each story, and what `Corpus` reports about them."""
    pieces, counts = [], Counter[str]()
    for story in stories:
        ids = vocabulary.encode(sfdiff.tokenize(story))
        counts.update(words=len(ids) - 1, unknown=ids.count(sfdiff.UNK))
        pieces += [np.array(piece, np.uint16).tobytes() for piece in data.cut(ids, counts)]
    return pieces, counts


def encode_all(
    stories: Iterable[str], vocabulary: sfdiff.Vocabulary, size: int
) -> Iterator[Encoded]:
    """`encode` a million characters at a time, in order, with few of them in memory at once."""
    stories, copy = itertools.tee(stories)
    totals = itertools.accumulate(map(len, copy))
    groups = (list(group) for _, group in itertools.groupby(stories, lambda _: next(totals) >> 20))
    if size <= PARALLEL_BYTES:
        yield from (encode(vocabulary, group) for group in groups)
        return
    workers, spawn = min(8, os.cpu_count() or 1), multiprocessing.get_context("spawn")
    pending: collections.deque[Future[Encoded]] = collections.deque()
    try:
        with ProcessPoolExecutor(
            workers, spawn, signal.signal, (signal.SIGINT, signal.SIG_IGN)
        ) as pool:
            for group in groups:
                pending.append(pool.submit(encode, vocabulary, group))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
    except BrokenExecutor:
        raise ValueError(
            "a process that prepared the text died, perhaps for lack of memory"
        ) from None


def write_corpus(source: Source, vocabulary: sfdiff.Vocabulary, size: int, folder: Path) -> None:
    """A story's checksum decides whether it is held out, so copies land on the same side."""
    counts, reports, held_out = Counter[str](), list[str](), None
    digest = hashlib.sha256(json.dumps(vocabulary.words).encode())
    stories = tqdm(read_stories(source, reports), "preparing", unit=" stories", leave=False)
    with contextlib.ExitStack() as stack:
        names = ["train.ids", "train.lengths", "valid.ids", "valid.lengths"]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for pieces, more in encode_all(stories, vocabulary, size):
            counts.update(more)
            for raw in pieces:
                bucket = zlib.crc32(raw) % 50
                held_out = bucket if held_out is None else held_out  # so it is never empty
                side = "valid" if bucket == held_out else "train"
                digest.update(raw)
                counts[side] += 1
                files[f"{side}.ids"].write(raw)
                files[f"{side}.lengths"].write(np.uint16(len(raw) // 2).tobytes())
    if not counts["train"]:
        raise ValueError(f"{source.paths[0]}: too small: no story is left after holding one out")
    about = {"tags": vocabulary.tags, "counts": counts, "reports": reports}
    (folder / "about.json").write_text(json.dumps(about | {"fingerprint": digest.hexdigest()}))


def prepare(source: Source, tags: dict[str, str] | int) -> Corpus:
    """Encode the files once. `tags` is the vocabulary to use, or the size of one to make."""
    inputs = [files_in(path) for path in source.paths]
    shapes = [[(file.suffix, file.stat().st_size) for file in files] for files in inputs]
    folders, contents = [path.is_dir() for path in source.paths], checksum(sum(inputs, []))
    key = json.dumps([CACHE_VERSION, tags, source.layout, source.column, folders, shapes, contents])
    folder = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not folder.exists():
        size = sum(size for files in shapes for _, size in files)
        if isinstance(tags, int):
            sample = itertools.islice(read_stories(source), 0, None, 1 + size // 30_000_000)
            tags = data.tag_words(list(sample), tags, load_tagger())
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch) / "corpus"  # it gets its real name only when it is whole
            partial.mkdir()
            write_corpus(source, sfdiff.Vocabulary(tags, ()), size, partial)
            if not folder.exists():
                partial.rename(folder)
    return Corpus(folder)
