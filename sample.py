"""Tell stories with a trained SF-Diff. Stories go to stdout, and all else to stderr."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

import torch

import sfdiff

__all__ = ["main"]

BOLD, DIM = "1;36", "2"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")  # one line, without the usage


@contextlib.contextmanager
def one_line_errors(memory_hint: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as in `| head`
        os._exit(0)
    except torch.OutOfMemoryError:
        sys.exit(f"error: out of memory; {memory_hint}")
    except (ValueError, OSError) as error:
        sys.exit(paint(f"error: {error}", "", sys.stderr))
    except KeyboardInterrupt:
        sys.exit(130)


def first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:200]


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.ones(1, device=device).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise ValueError(f"cannot use --device {name}: {first_line(error)}") from error
    return device


def paint(text: str, style: str, stream: TextIO) -> str:
    """On a terminal, add a style and defuse control characters. In a pipe, change nothing."""
    if not stream.isatty():
        return text
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    return f"\033[{style}m{text}\033[0m" if style and not os.environ.get("NO_COLOR") else text


def trace(stage: str, parts: list[tuple[str, float]]) -> None:
    """One line for each pass: the slots, unsure ones in brackets, or the sentences so far."""
    if stage == "scaffolder":
        parts = [(word, sure) for word, sure in parts if word not in ("<begin>", "<end>")]
        shown = [(word, BOLD) if sure > 0.5 else (f"({word})", DIM) for word, sure in parts]
    else:
        shown = [(text.strip(), "") if done else (f"{text.strip()}…", DIM) for text, done in parts]
    print(f"{stage}:", *(paint(*part, sys.stderr) for part in shown), file=sys.stderr)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--prompt", default="", help="text to continue")
    add("--keywords", default="", help='words to use in this order, such as "dog ball park"')
    add("--pattern", default="", help='text with blanks to fill, such as "The _ _ to the _."')
    add("--checkpoint", metavar="FILE_OR_DIR", help="default: out, or else the bundled model")
    add("-n", type=int, default=1, help="number of stories")
    add("--seed", type=int, help="default: a new one each time")
    add("--steps", type=int, default=sfdiff.STEPS, help="denoising steps (default: %(default)s)")
    add("--lag", type=int, default=sfdiff.LAG, help="between blocks (default: %(default)s)")
    add("--temperature", type=float, default=sfdiff.TEMPERATURE, help="the filler's; 0 is greedy")
    add("--trace", action="store_true", help="show every pass of the first story")
    add("--json", action="store_true", help="print one JSON object for each story")
    add("--device", help="default: cuda if there is one, else cpu")
    return parser.parse_args(argv)


def sample(args: argparse.Namespace) -> None:
    own_run = Path("out/model.pt")
    path = args.checkpoint or (own_run if own_run.exists() else None)
    stories = sfdiff.load(path, str(choose_device(args.device))).generate(
        args.prompt,
        keywords=args.keywords,
        pattern=args.pattern,
        n=args.n,
        seed=args.seed,
        steps=args.steps,
        lag=args.lag,
        temperature=args.temperature,
        watch=trace if args.trace else None,
    )
    if path is own_run:
        print(f"using your own run, {own_run}", file=sys.stderr)
    for i, story in enumerate(stories):
        if args.json:
            keys = ("text", "scaffold", "passes", "ms")
            print(json.dumps({key: getattr(story, key) for key in keys}))
        else:
            pieces = (paint(text, BOLD * keyword, sys.stdout) for text, keyword in story.pieces)
            print("\n" * (i > 0) + "".join(pieces))


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    with one_line_errors(memory_hint="lower -n"):
        sample(parse(argv))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
