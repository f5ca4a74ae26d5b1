"""Train the scaffolder and the filler together. With no flags: ten minutes of TinyStories."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import shlex
import signal
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

import sfdiff
from sfdiff import Config, SFDiff

if TYPE_CHECKING or not __package__:
    import data
    from sample import Parser, choose_device, first_line, one_line_errors
else:  # installed, this file is sfdiff.train
    from . import data
    from .sample import Parser, choose_device, first_line, one_line_errors

__all__ = ["main"]


class Preset(NamedTuple):
    config: Config
    vocabulary: int
    batch: int  # stories in a step, for each process
    minutes: float


PRESETS = {
    "tiny": Preset(Config(width=64, scaffolder_layers=2, filler_layers=2), 1024, 8, 1),
    "cpu": Preset(Config(), 4096, 16, 10),
    "gpu": Preset(Config(width=384, heads=8, scaffolder_layers=6, filler_layers=4), 8192, 32, 45),
}
# The flags that a resumed run cannot change.
SETTINGS = ("preset", "keyword_tags", "loss", "seed", "init")
REPORT_SECONDS = 120  # between validation, a sample and a checkpoint
COMPILE_SECONDS = 300  # a shorter run would not win back the time that compiling takes


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Keller Jordan et al., 2024).

    torch.optim.Muon always computes in bfloat16, which is very slow on hardware that lacks it.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, dtype: torch.dtype):
        super().__init__(matrices, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for matrix in self.param_groups[0]["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95)
            rows, columns = matrix.shape
            x = (update.T if rows > columns else update) / (update.norm() + 1e-7)
            x = x.to(self.dtype)
            for _ in range(5):  # Newton-Schulz: pushes every singular value towards 1
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            size = self.param_groups[0]["lr"] * max(1, rows / columns) ** 0.5
            matrix.mul_(1 - 0.05 * size).sub_(x.T if rows > columns else x, alpha=size)


def precision(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def to_device(value: Any, device: torch.device) -> Any:
    """Move a tensor, or named tuples of them."""
    if isinstance(value, Tensor):
        return value.to(device)
    return type(value)(*(to_device(part, device) for part in value))


class Trainer:
    """Optimises a module that maps a batch to (the loss, the losses to report)."""

    def __init__(self, model: nn.Module, device: torch.device, compiled: bool, rate: float = 1):
        self.model, self.device, self.dtype = model.to(device), device, precision(device)
        named = dict(model.named_parameters())
        body = [p for name, p in named.items() if "layers" in name or "crosses" in name]
        tables = [p for name, p in named.items() if "table" in name]
        rest = [p for p in named.values() if all(p is not other for other in body + tables)]
        adam = torch.optim.AdamW([{"params": tables}, {"params": rest}], betas=(0.9, 0.95))
        self.optimizers = [Muon(body, 0.0, self.dtype), adam]
        self.peak_rates = [0.015 * rate, 0.1 * rate, 0.004 * rate]  # body, tables, rest
        self.forward = (
            nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
        )
        self.compiled = compiled
        for module in model.modules():
            # Layers share their compiled code. The whole model takes far longer, for no gain.
            if compiled and isinstance(module, sfdiff.Layer):
                module.compile(dynamic=True)

    def backward(self, batch: Any) -> Tensor:
        self.model.zero_grad()
        half = self.dtype == torch.bfloat16
        # On a CPU, attention as plain matrix products beats the fused bfloat16 kernel.
        plain = half and self.device.type == "cpu"
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(plain)
        with (
            torch.compiler.set_stance("default" if self.compiled else "force_eager"),
            sdpa_kernel(SDPBackend.MATH) if plain else contextlib.nullcontext(),
            torch.autocast(self.device.type, torch.bfloat16, enabled=half),
        ):
            loss, reported = self.forward(to_device(batch, self.device))
        loss.backward()
        return reported

    def step(self, batch: Any, step: int, progress: float) -> list[float]:
        try:
            reported = self.backward(batch)
        except Exception as error:
            if not self.compiled or isinstance(error, torch.OutOfMemoryError):
                raise
            data.log(f"going on without torch.compile: {first_line(error)}")
            self.compiled = False
            reported = self.backward(batch)
        if not nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            raise ValueError(f"the loss is not finite at step {step}; the last save is kept")
        scale = min((step + 1) / 20, 1, 2 * (1 - progress))  # warm up, hold, fall to zero
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for group, rate in zip(groups, self.peak_rates, strict=True):
            group["lr"] = rate * scale
        for optimizer in self.optimizers:
            optimizer.step()
        return reported.tolist()


@torch.no_grad()
def validate(model: SFDiff, stories: data.Stories, device: torch.device) -> list[float]:
    """Both losses, always on the same held-out stories under the same noise."""
    losses = []
    for i, chosen in enumerate(itertools.islice(data.batch_order(stories, 8, seed=0), 12)):
        batch = data.make_batch(chosen, model.vocabulary, model.config, [i])
        losses.append(model(to_device(batch, device))[1])
    return torch.stack(losses).mean(0).tolist()


def save(contents: dict[str, Any], path: Path) -> None:
    """The old file stays whole until the new one is."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        raise ValueError(
            f"could not write {path} (is the disk full?); the old one is kept"
        ) from error


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def tags(text: str) -> tuple[str, ...]:
        chosen = set(re.findall(r"\w+", text.lower()))
        if not chosen or not chosen <= set(sfdiff.CONTENT_TAGS):
            raise argparse.ArgumentTypeError(f"choose among {','.join(sfdiff.CONTENT_TAGS)}")
        return tuple(tag for tag in sfdiff.CONTENT_TAGS if tag in chosen)

    parser = Parser(description=__doc__)
    add, budget = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--data", nargs="+", type=Path, metavar="FILE", help="default: download TinyStories")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    budget("--minutes", type=float, help="train this long in all")
    budget("--steps", type=int, help="train this many steps in all")
    add("--resume", action="store_true", help="go on with the run in --out")
    add("--init", metavar="CKPT", help="fine-tune this checkpoint, or 'bundled'")
    add("--preset", choices=PRESETS, help="default: cpu or gpu, as the device is")
    add("--keyword-tags", type=tags, help="default: noun; the paper: noun,verb,adj,adv")
    add("--loss", choices=["ce", "eps"], help="default: ce; the paper's Eq. 1: eps")
    add("--device", help="default: cuda if there is one, else cpu")
    add("--no-compile", action="store_true", help="do not use torch.compile")
    add("--seed", type=int, help="default: 0")
    args = parser.parse_args(argv)
    if any(x is not None and not 0 < x < math.inf for x in (args.minutes, args.steps)):
        parser.error("--minutes and --steps must be above 0")
    if args.seed and not 0 <= args.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")
    return args


def restore(args: argparse.Namespace) -> dict[str, Any]:
    """Read the run to resume, and take from it every flag that was not given."""
    saved = sfdiff.read_checkpoint(args.out / "resume.pt")
    for name in SETTINGS:
        given, before = getattr(args, name), saved["settings"][name]
        if given not in (None, before):
            raise ValueError(f"the run has --{name.replace('_', '-')} {before}, not {given}")
        setattr(args, name, before)
    args.data = args.data or [Path(path) for path in saved["settings"]["data"]]
    if not args.minutes and not args.steps:
        args.minutes, args.steps = saved["settings"]["minutes"], saved["settings"]["steps"]
    return saved


def with_keyword_tags(model: SFDiff, keyword_tags: tuple[str, ...]) -> SFDiff:
    """The same weights under another split. That changes the words' ids, so their rows move."""
    new = SFDiff(replace(model.config, keyword_tags=keyword_tags), model.vocabulary.tags)
    old_ids, weights = model.vocabulary.encode(new.vocabulary.words), model.state_dict()
    by_word = [name for name in weights if re.search("table|directions|log_prior", name)]
    new.load_state_dict(weights | {name: weights[name][old_ids] for name in by_word})
    return new


def build(args: argparse.Namespace, saved: dict[str, Any]) -> tuple[SFDiff, data.Corpus]:
    """The model to train (new, resumed or from --init), and its data."""
    preset = PRESETS[args.preset]
    if not args.data:  # a CPU reads under 3 MB a minute
        minutes = args.minutes or args.steps / 50
        wanted = data.SIZE if args.preset == "gpu" else int(3e6 * max(minutes, 7))
        args.data = [data.download(wanted)]
    torch.manual_seed(args.seed)
    if saved or args.init:
        source = None if args.init == "bundled" else args.init
        model = sfdiff.load(args.out / "resume.pt" if saved else source).train()
        if args.loss not in (None, model.config.loss):
            raise ValueError("--init keeps the checkpoint's own --loss")
        if new_split := args.keyword_tags not in (None, model.config.keyword_tags):
            model = with_keyword_tags(model, args.keyword_tags)
        config = model.config
        corpus = data.prepare(args.data, config.keyword_tags, model.vocabulary.tags)
        if saved and corpus.fingerprint != saved["fingerprint"]:
            raise ValueError("the run was trained on other data; to change data, use --init")
    else:
        tags = args.keyword_tags or preset.config.keyword_tags
        config = replace(preset.config, keyword_tags=tags, loss=args.loss or "ce")
        corpus = data.prepare(args.data, tags, preset.vocabulary)
        model, new_split = SFDiff(config, corpus.tags), True
    if new_split:
        model.scaffolder.log_prior.copy_(data.log_prior(corpus.train, model.vocabulary, config))
    args.keyword_tags, args.loss = config.keyword_tags, config.loss
    return model, corpus


class Run:
    """One training run. Under torchrun every process has one, and that of rank 0 saves."""

    def __init__(self, args: argparse.Namespace):
        self.args, device = args, choose_device(args.device)
        self.rank, self.processes = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
        local_rank = int(os.getenv("LOCAL_RANK", 0))
        if self.processes > 1:
            if device.type == "cuda":
                torch.cuda.set_device(local_rank)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(hours=2))

        saved = restore(args) if args.resume else {}
        if not saved and any(args.out.glob("*.pt")):
            raise ValueError(f"{args.out} holds an earlier run: add --resume, or change --out")
        args.preset = args.preset or ("gpu" if device.type == "cuda" else "cpu")
        args.minutes = args.minutes or (None if args.steps else PRESETS[args.preset].minutes)
        args.seed = args.seed or 0
        if local_rank > 0:  # wait while the machine's first process fills the cache
            dist.barrier()
        self.model, self.corpus = build(args, saved)
        if local_rank == 0 and self.processes > 1:
            dist.barrier()

        self.step, self.seconds = saved.get("step", 0), saved.get("seconds", 0.0)
        budget = 60 * args.minutes if args.minutes else args.steps  # a step takes about a second
        compiled = not args.no_compile and budget >= COMPILE_SECONDS
        self.trainer = Trainer(self.model, device, compiled, rate=0.2 if args.init else 1)
        for i, state in enumerate(saved.get("optimizers", [])):
            self.trainer.optimizers[i].load_state_dict(state)
        args.out.mkdir(parents=True, exist_ok=True)
        if self.rank == 0:
            size = f"{sum(p.numel() for p in self.model.parameters()) / 1e6:.1f}M parameters"
            mode = "compiled (the first step is slow)" if compiled else "eager"
            data.log(str(self.corpus))
            data.log(f"preset {args.preset}, {size}, on {device}, {self.trainer.dtype}, {mode}")

    def status(self, interrupted: bool) -> list[float]:
        """[The share of the budget that is used, whether to stop], agreed among all processes."""
        args = self.args
        used = self.step / args.steps if args.steps else self.seconds / (60 * args.minutes)
        both = torch.tensor([min(used, 1.0), interrupted or used >= 1], device=self.trainer.device)
        if self.processes > 1:
            dist.all_reduce(both, dist.ReduceOp.MAX)
        return both.tolist()

    def report(self, losses: list[float]) -> None:
        """Save, validate, and tell a story."""
        args, model = self.args, self.model
        settings = {name: getattr(args, name) for name in (*SETTINGS, "minutes", "steps")}
        settings["data"] = [str(path.resolve()) for path in args.data]
        clock = {"step": self.step, "seconds": self.seconds}
        exact = {
            "weights": model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.trainer.optimizers],
            "settings": settings,
            "fingerprint": self.corpus.fingerprint,
        }
        save(model.checkpoint() | clock | exact, args.out / "resume.pt")
        save(model.checkpoint(), args.out / "model.pt")

        valid = validate(model, self.corpus.valid, self.trainer.device)
        names = ["scaffolder", "filler", "valid_scaffolder", "valid_filler"]
        with (args.out / "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(clock | dict(zip(names, losses + valid, strict=True))), file=file)
        data.log(f"step {self.step}: validation scaffolder {valid[0]:.3f}, filler {valid[1]:.3f}")
        data.log(f"  {model.generate(seed=self.step)[0].text}")

    def train(self) -> None:
        interrupted = threading.Event()
        for name in (signal.SIGINT, signal.SIGTERM):  # finish the step and save
            signal.signal(name, lambda *_: interrupted.set())
        model, seed = self.model, self.args.seed
        size = PRESETS[self.args.preset].batch * self.processes
        batches = data.batch_order(self.corpus.train, size, seed, skip=self.step)
        first_step, last_report, recent = self.step, self.seconds, []
        progress, stop = self.status(False)
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(total=1.0, initial=progress, bar_format=layout, disable=self.rank > 0) as bar:
            while not stop:
                started = time.perf_counter()
                stories = next(batches)[self.rank :: self.processes]
                seeds = [seed, self.step, self.rank]  # so a resumed run draws the same noise
                batch = data.make_batch(stories, model.vocabulary, model.config, seeds)
                losses = self.trainer.step(batch, self.step, progress)
                if self.step > first_step:  # the first step is mostly compiling
                    self.seconds += time.perf_counter() - started
                self.step += 1
                recent.append(losses)
                progress, stop = self.status(interrupted.is_set())
                bar.set_postfix(scaffolder=losses[0], filler=losses[1], refresh=False)
                bar.update(progress - bar.n)
                if self.rank == 0 and (stop or self.seconds - last_report >= REPORT_SECONDS):
                    with torch.compiler.set_stance("force_eager"):
                        self.report(torch.tensor(recent).mean(0).tolist())
                    last_report, recent = self.seconds, []
        if self.rank == 0:
            advice = "go on with --resume --out" if progress < 1 else "sample with --checkpoint"
            data.log(f"saved at step {self.step}; {advice} {shlex.quote(str(self.args.out))}")


def main(argv: Sequence[str] | None = None) -> None:
    torch.set_flush_denormal(True)  # tiny attention weights would otherwise slow a CPU down
    with one_line_errors(memory_hint="choose a smaller --preset"):
        Run(parse(argv)).train()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
