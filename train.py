"""Train the scaffolder and the filler together. With no flags: ten minutes of TinyStories."""

from __future__ import annotations

import signal

if __name__ == "__main__":  # importing torch takes seconds, and Ctrl-C has nothing to save yet
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import shlex
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import sfdiff
from sfdiff import Config, SFDiff

if TYPE_CHECKING or not __package__:
    import corpus
    import data
else:  # installed, this file is sfdiff.train
    from . import corpus, data

__all__ = ["main"]


def train(run: Run, interrupted: threading.Event) -> None:
    model, settings, clock = run.model, run.settings, run.clock
    batches = run.text.train.batches(
        settings.batch, settings.seed, skip=clock.step, processes=run.processes
    )
    chances = data.listing_chances(run.text.train.ids, model.vocabulary)
    groups = data.name_groups(run.text.train.ids, model.vocabulary)
    while run.goes_on(interrupted.is_set()):
        seeds = [settings.seed, clock.step, run.rank]  # so a resumed run draws the same noise
        stories = data.rename(next(batches)[run.rank :: run.processes], groups, seeds)
        batch = data.make_batch(stories, model.vocabulary, model.config, seeds, chances)
        losses = run.trainer.backward(batch)
        run.trainer.update(clock.step, run.progress)
        run.record(losses.tolist())  # and now and then: validate, save, tell a story
    run.finish()


@dataclass(frozen=True)
class Settings:
    """What a run is. All but the last are flags, and the defaults are the `cpu` preset."""

    preset: str = "cpu"
    width: int = 128
    scaffolder_layers: int = 3
    filler_layers: int = 2
    keyword_tags: tuple[str, ...] = ("noun",)
    loss: str = "ce"
    batch: int = 16  # stories in a step, for each process
    lr: float = 0.025  # the peak for the matrices; the other weights' is in proportion
    seed: int = 0
    init: str | None = None
    minutes: float | None = 10
    steps: int | None = None
    data: tuple[str, ...] = ()
    layout: str | None = None
    column: str | None = None
    recipe: int = 2  # see RECIPES


PRESETS = {
    "tiny": Settings("tiny", 64, 2, 2, batch=8, minutes=1),
    "cpu": Settings(),
    "gpu": Settings("gpu", 384, 6, 4, batch=32, lr=0.015, minutes=45),
}
VOCABULARY = {"tiny": 1024, "cpu": 4096, "gpu": 8192}

# ------------------------------------------------------------------------------------------------
# A step


class Recipe(NamedTuple):
    matrices: str  # Muon trains the weights whose names match this, and AdamW the rest
    momentum: float  # Muon's
    rates: tuple[float, float, float]  # over --lr: the matrices', the tables', the rest's


RECIPES = {
    1: Recipe("layers|crosses", 0.95, (1, 1 / 0.15, 1 / 3.75)),  # older runs and bench/gpt.py
    2: Recipe("layers|crosses|head|_in.weight", 0.85, (1, 1.6, 0.16)),  # every linear map
}


class Trainer:
    """Optimises a module that maps a batch to (the loss, the losses to report)."""

    def __init__(
        self, model: nn.Module, device: torch.device, lr: float, recipe: int = Settings.recipe
    ):
        self.model, self.device, self.dtype = model.to(device), device, sfdiff.precision(device)
        named, (pattern, momentum, rates) = dict(model.named_parameters()), RECIPES[recipe]
        body = [name for name in named if re.search(pattern, name)]
        tables = [name for name in named if "table" in name]
        self.names = [body, tables, [name for name in named if name not in body + tables]]
        matrices, *others = ([named[name] for name in group] for group in self.names)
        adam = torch.optim.AdamW([{"params": p} for p in others], betas=(0.9, 0.95), foreach=True)
        self.optimizers = [Muon(matrices, 0.0, momentum, self.dtype), adam]
        self.peak_rates = [lr * rate for rate in rates]
        self.forward = (
            nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
        )
        self.compiled = False

    def backward(self, batch: Any) -> Tensor:
        self.model.zero_grad()
        # On a CPU, attention as plain matrix products beats the fused bfloat16 kernel.
        plain = self.dtype == torch.bfloat16 and self.device.type == "cpu"
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(plain)
        try:
            with (
                torch.compiler.set_stance("default" if self.compiled else "force_eager"),
                sdpa_kernel(SDPBackend.MATH) if plain else contextlib.nullcontext(),
                sfdiff.autocast(self.device),
            ):
                loss, reported = self.forward(to_device(batch, self.device))
            loss.backward()
        except Exception as error:
            if not self.compiled or corpus.is_out_of_memory(error):
                raise
            corpus.log(f"going on without torch.compile: {sfdiff.first_line(error)}")
            self.compiled = False
            return self.backward(batch)
        return reported

    def update(self, step: int, progress: float) -> None:
        if not nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            raise ValueError(f"the loss is not finite at step {step}; the last save is kept")
        scale = min((step + 1) / 20, 1, 1.5 * (1 - progress))  # warm up, hold, fall to zero
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for group, rate in zip(groups, self.peak_rates, strict=True):
            group["lr"] = rate * scale
        for optimizer in self.optimizers:
            optimizer.step()

    def compile(self) -> None:
        """Layers share their compiled code. The whole model takes far longer, for little gain."""
        self.compiled = True
        for module in self.model.modules():
            if isinstance(module, sfdiff.Layer):
                module.compile(dynamic=True)

    def restore(self, states: list[dict[str, Any]], saved_names: Iterable[str]) -> None:
        """Optimisers number their weights. One that is newer than the saved run starts afresh."""
        groups = [self.names[0], self.names[1] + self.names[2]]
        for optimizer, state, names in zip(self.optimizers, states, groups, strict=True):
            numbers = [i for i, name in enumerate(names) if name in saved_names]
            renumbered = {numbers[old]: moments for old, moments in state["state"].items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": renumbered})


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Keller Jordan et al., 2024).

    torch.optim.Muon always computes in bfloat16, which is very slow on hardware that lacks it.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, momentum: float, dtype: torch.dtype):
        super().__init__(matrices, {"lr": lr})
        self.momentum, self.dtype = momentum, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        alike: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}  # one shape is one product
        for matrix in self.param_groups[0]["params"]:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - self.momentum)
            update = matrix.grad.lerp(momentum, self.momentum).to(self.dtype)
            alike.setdefault(matrix.shape, []).append((matrix, update))
        for (rows, columns), pairs in alike.items():
            x = torch.stack([update.T if rows > columns else update for _, update in pairs])
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
            for _ in range(5):  # Newton-Schulz: pushes every singular value towards 1
                gram = x @ x.mT
                x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            size = self.param_groups[0]["lr"] * max(1, rows / columns) ** 0.5
            for (matrix, _), update in zip(pairs, x.mT if rows > columns else x, strict=True):
                matrix.mul_(1 - 0.05 * size).sub_(update, alpha=size)


def to_device(value: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


@torch.no_grad()
def validate(model: SFDiff, stories: corpus.Stories, device: torch.device) -> list[float]:
    """Both losses, always on the same held-out stories under the same noise."""
    losses, count = [], min(16, math.ceil(len(stories) / 8))
    for i, chosen in enumerate(itertools.islice(stories.batches(8, seed=0), count)):
        batch = data.make_batch(chosen, model.vocabulary, model.config, [i])
        losses.append(model(to_device(batch, device))[1])
    return torch.stack(losses).mean(0).tolist()


# ------------------------------------------------------------------------------------------------
# A run

REPORTS, REPORT_SECONDS = 10, 180  # a run reports this many times, and at least this often
COMPILE_SECONDS = 300  # a shorter run would not win back the time that compiling takes
TIMED_STEPS = 10  # these run uncompiled, and tell how long a budget of steps will take


@dataclass
class Clock:
    step: int = 0
    seconds: float = 0.0
    pace: float = 0.0  # seconds for an uncompiled step


class Run:
    """One training run. Under torchrun every process has one, and that of rank 0 saves."""

    def __init__(self, args: argparse.Namespace, saved: dict[str, Any], device: torch.device):
        self.out, self.may_compile = args.out, not args.no_compile
        self.rank, self.processes = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
        is_first = os.getenv("LOCAL_RANK", "0") == "0"
        if not is_first:  # wait while the machine's first process fills the cache
            dist.barrier()
        self.settings = settings = settle(args, saved, device)
        self.model, self.text = build(settings, saved, args.out)
        if is_first and self.processes > 1:
            dist.barrier()
        self.trainer = Trainer(self.model, device, settings.lr, settings.recipe)
        self.clock = Clock(saved.get("step", 0), saved.get("seconds", 0.0), saved.get("pace", 0.0))
        self.best: dict[str, Any] = saved.get("best", {"loss": math.inf})
        if saved:
            self.trainer.restore(saved["optimizers"], saved["weights"])
        self.recent: list[list[float]] = []
        self.progress = self.reported = self.used()
        self.reported_seconds, self.is_warm = self.clock.seconds, False
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        if self.rank == 0:
            for path, report in zip(settings.data, self.text.reports, strict=True):
                corpus.log(f"{path}: {report}")
            size = f"{sum(p.numel() for p in self.model.parameters()) / 1e6:.1f}M parameters"
            corpus.log(
                f"{self.text}\npreset {settings.preset}, {size}, on {device}, {self.trainer.dtype}"
            )
        self.bar = tqdm(total=1.0, initial=self.progress, bar_format=layout, disable=self.rank > 0)

    def used(self) -> float:
        """The share of the budget that is spent."""
        if self.settings.steps:
            return min(1.0, self.clock.step / self.settings.steps)
        return min(1.0, self.clock.seconds / (60 * (self.settings.minutes or 0)))

    def goes_on(self, interrupted: bool) -> bool:
        """Whether to take another step, as agreed among all processes. Starts its clock."""
        both = torch.tensor(
            [self.used(), interrupted or self.used() >= 1], device=self.trainer.device
        )
        if self.processes > 1:
            dist.all_reduce(both, dist.ReduceOp.MAX)
        self.progress, stop = both.tolist()
        clock, steps = self.clock, self.settings.steps
        if self.may_compile and not stop and clock.step >= TIMED_STEPS:
            self.may_compile, clock.pace = False, clock.pace or clock.seconds / max(1, clock.step)
            expected = steps * clock.pace if steps else 60 * (self.settings.minutes or 0)
            if expected >= COMPILE_SECONDS:
                corpus.log("compiling, which takes a minute or two")
                self.trainer.compile()
                self.is_warm = False
        self.started = time.perf_counter()
        return not stop

    def record(self, losses: list[float]) -> None:
        self.clock.seconds += (time.perf_counter() - self.started) * self.is_warm
        self.clock.step, self.is_warm = self.clock.step + 1, True  # a first step is mostly set-up
        self.recent.append(losses)
        self.bar.set_postfix(scaffolder=losses[0], filler=losses[1], refresh=False)
        self.bar.update(self.used() - self.bar.n)
        is_due = int(REPORTS * self.used()) > int(REPORTS * self.reported)
        if is_due or self.clock.seconds - self.reported_seconds >= REPORT_SECONDS:
            self.report()

    def report(self) -> None:
        """Validate, save, and tell a story."""
        recent, self.recent, step = self.recent, [], self.clock.step
        self.reported, self.reported_seconds = self.used(), self.clock.seconds
        if self.rank > 0:
            return
        with torch.compiler.set_stance("force_eager"):
            valid = validate(self.model, self.text.valid, self.trainer.device)
            if not math.isfinite(sum(valid)):
                raise ValueError(f"the loss is not finite at step {step}; the last save is kept")
            if sum(valid) < self.best["loss"]:
                self.best = {
                    "loss": sum(valid),
                    "step": step,
                    "model": sfdiff.checkpoint(self.model),
                }
            self.save()
            story = self.model.generate(seed=step)[0].text
        if recent:
            names = ["scaffolder", "filler", "valid_scaffolder", "valid_filler"]
            losses = dict(zip(names, torch.tensor(recent).mean(0).tolist() + valid, strict=True))
            with (self.out / "metrics.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps({"step": step, "seconds": self.clock.seconds} | losses), file=file)
        corpus.log(
            f"step {step}: validation scaffolder {valid[0]:.3f}, filler {valid[1]:.3f}\n  {story}"
        )
        if sum(valid) > 1.1 * self.best["loss"]:
            corpus.log(
                f"warning: overfitting: validation loss is {sum(valid):.2f}, up from "
                f"{self.best['loss']:.2f}; give it more text or less time"
            )

    def save(self) -> None:
        """resume.pt holds the best weights too, so that model.pt can always be made from it."""
        exact = {
            "weights": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.trainer.optimizers],
            "settings": asdict(self.settings),
            "fingerprint": self.text.fingerprint,
            "best": self.best,
        }
        everything = sfdiff.checkpoint(self.model) | asdict(self.clock) | to_device(exact, "cpu")
        corpus.save(everything, self.out / "resume.pt")
        corpus.save(self.best["model"], self.out / "model.pt")

    def finish(self) -> None:
        if self.recent or not self.is_warm:
            self.report()
        self.bar.close()
        if self.rank == 0:
            advice = (
                "go on with --resume --out" if self.progress < 1 else "sample with --checkpoint"
            )
            if self.best["step"] < self.clock.step:
                corpus.log(
                    f"model.pt has the weights of step {self.best['step']}, the best by validation"
                )
            corpus.log(f"saved at step {self.clock.step}; {advice} {shlex.quote(str(self.out))}")


def build(settings: Settings, saved: dict[str, Any], out: Path) -> tuple[SFDiff, corpus.Corpus]:
    """The model to train (new, resumed or from --init), and its text."""
    source = corpus.Source([Path(path) for path in settings.data], settings.layout, settings.column)
    torch.manual_seed(settings.seed)
    if saved or settings.init:
        old = sfdiff.load(out / "resume.pt" if saved else settings.init)
        text = corpus.prepare(source, old.vocabulary.tags)
        model = SFDiff(replace(old.config, keyword_tags=settings.keyword_tags), text.tags)
        model.load_state_dict(old.state_dict())
        is_new_split = model.config != old.config
    else:
        text, is_new_split = corpus.prepare(source, VOCABULARY[settings.preset]), True
        shape: Any = {name: getattr(settings, name) for name in OF_THE_MODEL}
        model = SFDiff(Config(heads=8 if settings.preset == "gpu" else 4, **shape), text.tags)
        vectors = data.word_vectors(text.train.ids, len(model.vocabulary.words), settings.width)
        for network in (model.scaffolder, model.filler):
            network.word_table.weight.data.copy_(vectors)
    if is_new_split:
        model.scaffolder.log_prior.copy_(data.log_prior(text.train.ids, model.vocabulary))
    if saved and text.fingerprint != saved["fingerprint"]:
        before, now = (
            [Path(p).name for p in d] for d in (saved["settings"]["data"], settings.data)
        )
        if saved["format"] > 1 or before != now:
            raise ValueError("the run was trained on other data; to change data, use --init")
        corpus.log("this version reads the run's text differently; going on from its last step")
    return model, text


# ------------------------------------------------------------------------------------------------
# The command line

OF_THE_MODEL = ("width", "scaffolder_layers", "filler_layers", "keyword_tags", "loss")
MAY_CHANGE = ("minutes", "steps", "data", "layout", "column")  # on --resume; the text is checked


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def tags(text: str) -> tuple[str, ...]:
        chosen = set(re.findall(r"\w+", text.lower()))
        if not chosen or not chosen <= set(sfdiff.CONTENT_TAGS):
            raise argparse.ArgumentTypeError(f"choose among {','.join(sfdiff.CONTENT_TAGS)}")
        return tuple(tag for tag in sfdiff.CONTENT_TAGS if tag in chosen)

    parser = corpus.Parser(description=__doc__)
    add, budget = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--data", nargs="+", metavar="PATH", help="files or folders; default: download TinyStories")
    add("--layout", choices=corpus.LAYOUTS, help="of the files; default: detect it")
    add("--column", help="of a table or of JSON objects; default: text or story")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    budget("--minutes", type=float, help="train this long in all")
    budget("--steps", type=int, help="train this many steps in all")
    add("--resume", action="store_true", help="go on with the run in --out")
    add("--init", metavar="CKPT", help="fine-tune this checkpoint, or 'bundled'")
    add("--preset", choices=PRESETS, help="default: cpu or gpu, as the device is")
    add("--lr", type=float, help="peak learning rate")
    for name in ("batch", "width", "scaffolder-layers", "filler-layers"):
        add(f"--{name}", type=int, help="default: the preset's")
    add("--keyword-tags", type=tags, help="default: noun; the paper: noun,verb,adj,adv")
    add("--loss", choices=["ce", "eps"], help="default: ce; the paper's Eq. 1: eps")
    add("--device", help="default: cuda if there is one, else cpu")
    add("--no-compile", action="store_true", help="do not use torch.compile")
    add("--seed", type=int, help="default: 0")
    args = parser.parse_args(argv)
    for name in ("minutes", "steps", "lr", "batch", "width", "scaffolder_layers", "filler_layers"):
        if getattr(args, name) is not None and not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if args.width and args.width % 16:
        parser.error("--width must be a multiple of 16")
    if args.seed and not 0 <= args.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")
    return args


def read_run(path: Path) -> dict[str, Any]:
    saved = sfdiff.read_checkpoint(path)
    if not {"settings", "optimizers", "fingerprint"} <= saved.keys():
        raise ValueError(f"{path}: only a model, not a run to resume; fine-tune it with --init")
    saved["settings"].setdefault("recipe", 1)
    if saved["format"] == 1:  # its presets fixed these
        old = saved["settings"]
        batch, lr = (
            {"tiny": 8, "cpu": 16, "gpu": 32}[old["preset"]],
            0.003 if old["init"] else 0.015,
        )
        saved["settings"] = (
            old | {"batch": batch, "lr": lr} | {n: saved["config"][n] for n in OF_THE_MODEL}
        )
    return saved


def settle(args: argparse.Namespace, saved: dict[str, Any], device: torch.device) -> Settings:
    """The flags that were given, over those of the run, or of --init and the preset."""
    given = {n: vars(args)[n] for n in asdict(Settings()) if vars(args).get(n) is not None}
    if args.minutes or args.steps:
        given |= {"minutes": args.minutes, "steps": args.steps}
    base = PRESETS[args.preset or ("gpu" if device.type == "cuda" else "cpu")]
    fixed: set[str] = set()
    if saved:
        base, fixed = Settings(**saved["settings"]), given.keys() - MAY_CHANGE
    elif args.init:
        config = asdict(sfdiff.load(args.init).config)
        base = replace(base, lr=0.003, **{name: config[name] for name in OF_THE_MODEL})
        fixed = (given.keys() & OF_THE_MODEL) - {"keyword_tags"}
    for name in sorted(fixed):
        if given[name] != (before := getattr(base, name)):
            owner = "the run has" if saved else "--init keeps the checkpoint's own"
            raise ValueError(f"{owner} --{name.replace('_', '-')} {before}, not {given[name]}")
    settings = replace(base, **given)
    paths = settings.data
    if not paths:  # a CPU reads under 5 MB a minute
        minutes = settings.minutes or (settings.steps or 0) / 100
        wanted = corpus.SIZE if settings.preset == "gpu" else int(5e6 * max(minutes, 5))
        paths = (str(corpus.download(wanted)),)
    if saved and saved["format"] == 1 and not (settings.layout or settings.column):
        try:
            next(corpus.read_stories(corpus.Source(list(map(Path, paths)))))
        except ValueError:  # format 1 took for prose what is refused now
            settings = replace(settings, layout="paragraphs")
    return replace(settings, data=tuple(str(Path(path).resolve()) for path in paths))


def start(args: argparse.Namespace, stack: contextlib.ExitStack) -> Run:
    device, local_rank = sfdiff.choose_device(args.device), int(os.getenv("LOCAL_RANK", 0))
    is_shared = int(os.getenv("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":  # under torchrun, the processes take the GPUs from this one on
        device = sfdiff.choose_device(f"cuda:{(device.index or 0) + local_rank}")
        torch.cuda.set_device(device)
    if is_shared:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))
        stack.callback(dist.destroy_process_group)
    saved = read_run(args.out / "resume.pt") if args.resume else {}
    if int(os.getenv("RANK", 0)) == 0:
        stack.enter_context(corpus.claim(args.out))
    if not saved and any(args.out.glob("*.pt")):
        raise ValueError(f"{args.out} holds an earlier run: add --resume, or change --out")
    return Run(args, saved, device)


def main(argv: Sequence[str] | None = None) -> None:
    torch.set_flush_denormal(True)  # tiny attention weights would otherwise slow a CPU down
    with (
        corpus.one_line_errors("lower --batch, or choose a smaller --preset"),
        contextlib.ExitStack() as stack,
    ):
        with corpus.on_signals(signal.default_int_handler):  # stop at once, and tidy up
            run = start(parse(argv), stack)
        interrupted = threading.Event()
        with corpus.on_signals(lambda *_: interrupted.set()):  # finish the step, and save
            train(run, interrupted)


if __name__ == "__main__":
    main()
