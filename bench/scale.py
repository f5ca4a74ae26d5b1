"""Time and peak memory of preparing a repeated file, and of training on it (Linux)."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import data
import train
from bench.report import Table

PREPARE = "import sys, pathlib, data; data.prepare([pathlib.Path(sys.argv[1])], ['noun'], 4096)"


def cost(arguments: list[str], cache: str) -> tuple[int, int]:
    """(CPU seconds, peak resident MB) of a new Python process."""
    command, environment = [sys.executable, *arguments], os.environ | {"SFDIFF_CACHE": cache}
    with subprocess.Popen(command, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ValueError(f"failed: {' '.join(command)}")
    return round(usage.ru_utime + usage.ru_stime), usage.ru_maxrss // 1024


def measure(path: Path) -> Table:
    rows, text = [], path.read_bytes() + b"\n<|endoftext|>\n"
    for copies in (1, 10, -(-data.SIZE // len(text))):  # the last is TinyStories' size
        with tempfile.TemporaryDirectory() as folder:
            repeated = Path(folder) / "repeated.txt"
            with repeated.open("wb") as file:
                file.writelines([text] * copies)
            seconds, peak = cost(["-c", PREPARE, str(repeated)], folder)
            row = {"File, MB": round(copies * len(text) / 1e6), "Prepare, s": seconds}
            row["Prepare, MB"] = peak
            if copies > 10:
                flags = ["--data", str(repeated), "--out", f"{folder}/out", "--steps", "100"]
                _, training = cost([train.__file__, *flags, "--preset", "cpu"], folder)
            rows.append(row | {"Train, MB": training if copies > 10 else ""})
    return rows
