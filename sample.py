"""Tell stories with a trained SF-Diff. Stories go to stdout, and all else to stderr."""

from __future__ import annotations

import signal

if __name__ == "__main__":  # importing torch takes seconds, and Ctrl-C has nothing to save
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
import functools
import io
import itertools
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sfdiff

if TYPE_CHECKING or not __package__:
    import corpus
else:  # installed, this file is sfdiff.sample
    from . import corpus

__all__ = ["main"]


def highlight(keyword: str) -> str:
    is_plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR")
    return keyword if is_plain else f"\033[1;36m{keyword}\033[0m"


def trace(passes: Iterator[int], block: int, stage: str, parts: Any) -> None:
    """A pass: each block's signal level and slots, unsure ones in brackets; or the text so far."""
    if stage == "scaffolder":
        rows = []
        for start in range(0, len(parts), block):
            words = [w if sure > 0.5 else f"({w})" for w, sure in parts[start : start + block]]
            words = words[: [*words, "<end>"].index("<end>") + 1]
            rows.append((f"  block {start // block + 1:<2} r={parts.r[start]:.1f} | ", words))
    else:
        rows = [("  ", [text.strip() + "…" * (not done) for text, done in parts])]
    corpus.log(f"{stage}: pass {next(passes)}")
    width = shutil.get_terminal_size().columns
    for label, words in rows:
        line = corpus.defuse(" ".join(words), sys.stderr)
        corpus.log(
            textwrap.fill(line, width, initial_indent=label, subsequent_indent=" " * len(label))
        )


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, usual = corpus.Parser(description=__doc__), sfdiff.Sampler()
    add = parser.add_argument
    add("--prompt", default="", help="text to continue")
    add("--ending", help="text to end with")
    add("--keywords", help='words to use in this order, such as "dog ball park"')
    add("--scaffold", help='a plan to fill, such as "Mia kite . _ _ tree ."')
    add("--pattern", help='text with blanks to fill, such as "The _adj _noun _."')
    add("--checkpoint", metavar="PATH", help="or 'bundled'; default: out, or else bundled")
    add("-n", type=int, default=1, help="number of stories")
    add("--seed", type=int, help="default: a new one each time")
    add("--steps", type=int, help=f"denoising steps for each block (default: {usual.steps})")
    add("--lag", type=int, help=f"passes between the starts of blocks (default: {usual.lag})")
    add("--buffer", type=int, help="the most blocks that run at once (default: all that start)")
    add("--guidance", type=float, help=f"from the next-keyword head (default: {usual.guidance})")
    add("--noise", type=float, help=f"the scaffolder's temperature (default: {usual.noise})")
    add("--plain", action="store_true", help="plain DDPM, without the sampling aids")
    add("--temperature", type=float, help=f"the filler's (default: {usual.temperature})")
    add("--compile", action="store_true", help="run passes of fixed shapes through torch.compile")
    add("--trace", action="store_true", help="show every pass of the first story")
    add("--json", action="store_true", help="print one JSON object for each story")
    add("--device", help="default: cuda if there is one, else cpu")
    return parser.parse_args(argv)


def sample(checkpoint: str | None, device: str, show: bool, as_json: bool, **options: Any) -> None:
    own_run = Path("out/model.pt")
    path = checkpoint or (own_run if own_run.exists() else None)
    model = sfdiff.load(path, device)
    watch = functools.partial(trace, itertools.count(1), model.config.block) if show else None
    stories = model.generate(**options, watch=watch)
    if path is own_run:
        corpus.log(f"using your own run, {own_run}; --checkpoint bundled is the bundled model")
    for i, story in enumerate(stories):
        if as_json:
            keys = ("text", "scaffold", "passes", "ms")
            print(json.dumps({key: getattr(story, key) for key in keys}))
        else:
            pieces = ((corpus.defuse(text, sys.stdout), bold) for text, bold in story.pieces)
            print("\n" * (i > 0) + "".join(highlight(t) if bold else t for t, bold in pieces))


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    with corpus.one_line_errors(memory_hint="lower -n"):
        flags = vars(parse(argv))
        sample(show=flags.pop("trace"), as_json=flags.pop("json"), **flags)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
