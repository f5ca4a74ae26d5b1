"""Time and peak memory of preparing a repeated file, and of training on it (Linux)."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import train
from bench.report import Table

PREPARE = """
import sys, pathlib, time, corpus
corpus.prepare(corpus.Source([pathlib.Path(sys.argv[1])]), 4096)
print(time.process_time())
"""


def cost(arguments: list[str], cache: str) -> tuple[bytes, int, int]:
    """Of a new Python process and its children: (output, CPU seconds, the highest peak in MB)."""
    command, environment = [sys.executable, *arguments], os.environ | {"SFDIFF_CACHE": cache}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        output = b"".join(process.stdout or [])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ValueError(f"failed: {' '.join(command)}")
    return output, round(usage.ru_utime + usage.ru_stime), usage.ru_maxrss // 1024


def measure(path: Path) -> Table:
    rows, text = [], path.read_bytes() + b"\n<|endoftext|>\n"
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            repeated = Path(folder) / "repeated.txt"
            with repeated.open("wb") as file:
                file.writelines([text] * copies)
            alone, seconds, peak = cost(["-c", PREPARE, str(repeated)], folder)
            flags = ["--data", str(repeated), "--out", f"{folder}/out", "--steps", "10"]
            *_, training = cost([train.__file__, *flags, "--preset", "cpu"], folder)
        rows.append(
            {
                "File, MB": round(copies * len(text) / 1e6),
                "Prepare, s": seconds,
                "Of which serial": round(float(alone)),
                "Prepare, MB": peak,
                "Train, MB": training,
            }
        )
    return rows
