"""The README's animation: one real run of each model, replayed slowly on the same clock."""

from __future__ import annotations

import re
import time

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

import sfdiff
from bench.gpt import GPT
from bench.report import DOCS
from bench.speed import words_in
from bench.stages import generator

SEED, FRAMES, COLUMNS, LINES = 0, 70, 54, 22
LETTER, LINE, MARGIN = 8, 18, 16  # pixels
INK, FAINT, KEYWORD = "#222222", "#aaaaaa", "#0b62c4"

Words = list[tuple[str, str]]  # (word, colour)
Run = list[tuple[float, str, Words]]  # after each pass: (ms, what is happening, what is shown)


def run_sfdiff(model: sfdiff.SFDiff) -> tuple[Run, int]:
    """The run, and the length of its story in words."""
    passes, started = [], time.perf_counter()
    story = model.generate(
        seed=SEED, watch=lambda *seen: passes.append((time.perf_counter(), seen))
    )[0]
    run: Run = []
    for moment, (stage, parts) in passes:
        if stage == "scaffolder":
            slots = [(sfdiff.normalise(word), sure) for word, sure in parts if word[0] != "<"]
            words = [(f" {word}", KEYWORD if sure > 0.5 else FAINT) for word, sure in slots]
        else:
            text = "".join(" " * (s != '"') + s + " …" * (not done) for s, done in parts)
            found = re.findall(r" ?\w+| ?\S", text)
            words = [(word, KEYWORD if word.strip() in story.scaffold else INK) for word in found]
        run.append((1000 * (moment - started), stage, words))
    return run, words_in(story.text)


def run_gpt(gpt: GPT, temperature: float, length: int) -> Run:
    """Of the stories that the GPT ends by itself, the one nearest to `length` words."""
    runs = []
    for seed in range(12):
        started, written = time.perf_counter(), gpt.write(1, generator(gpt, seed), temperature)
        runs.append([(int(word), 1000 * (time.perf_counter() - started)) for word in written])
    passes = min(runs, key=lambda run: abs(len(run) - length))
    words = [(text, INK) for text in sfdiff.spell([gpt.vocabulary.words[i] for i, _ in passes])]
    return [(ms, "writing", words[: i + 1]) for i, (_, ms) in enumerate(passes)]


def frame(runs: dict[str, Run], now: float, font: ImageFont.FreeTypeFont) -> Image.Image:
    panel = COLUMNS * LETTER + 2 * MARGIN
    image = Image.new("RGB", (2 * panel, (LINES + 2) * LINE + 2 * MARGIN), "white")
    pen = ImageDraw.Draw(image)
    pen.line([(panel, MARGIN), (panel, image.height - MARGIN)], FAINT)
    for left, (name, run) in zip([MARGIN, panel + MARGIN], runs.items(), strict=True):
        past = [entry for entry in run if entry[0] <= now]
        ms, stage, words = past[-1] if past else (0, "", [])
        state = f"{ms:.0f} ms   done" if len(past) == len(run) else f"{now:.0f} ms   {stage}"
        pen.text((left, MARGIN), f"{name}   pass {len(past)}   {state}", "black", font)
        column, line = 0, 2
        for word, colour in words:
            if word[:1] == " " and column + len(word) > COLUMNS - 2:
                column, line = 0, line + 1
            word = word if column else word.lstrip()
            pen.text((left + column * LETTER, MARGIN + line * LINE), word, colour, font)
            column += len(word)
    return image


def draw(model: sfdiff.SFDiff, gpt: GPT, temperature: float) -> None:
    run_sfdiff(model)  # to warm up
    ours, length = run_sfdiff(model)
    runs = {"SF-Diff": ours, "GPT": run_gpt(gpt, temperature, length)}
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 13)
    end = max(run[-1][0] for run in runs.values())
    first, *rest = (frame(runs, end * ((i + 1) / FRAMES), font) for i in range(FRAMES))
    durations = [160] * (FRAMES - 1) + [5000]
    first.save(DOCS / "race.gif", save_all=True, append_images=rest, duration=durations, loop=0)
