"""The training loop: the same on a laptop and on eight GPUs."""

import json
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from pipeline.checkpoint import Checkpoint
from pipeline.device import compute_dtype, map_tensors, precision, to_device
from pipeline.errors import UserError
from pipeline.figures import plot_losses
from pipeline.training import lora, run
from pipeline.training.augment import augment
from pipeline.training.loader import Pass, Steps
from pipeline.training.optim import Descent
from pipeline.training.parallel import World, gather, placed_like
from pipeline.training.recipes import Recipe

HELD_OUT_TIMES = 20  # per run


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM only leave a note, so that the step can finish and be saved. A second Ctrl-C ends it now."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Trainer:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, world: World, folder: Path, run_id: str) -> None:
        self.checkpoint, self.recipe, self.world, self.folder, self.run_id = checkpoint, recipe, world, folder, run_id
        self.model, self.dtype = checkpoint.model, compute_dtype(world.device, checkpoint.model.config)
        self.descent = Descent(self.model, muon=not recipe.pretrained, weight_decay=recipe.weight_decay)
        self.tensors: dict[str, Tensor] = self.model.state_dict()  # they share their memory with the model's
        self.trained = {name: self.tensors[name] for name in self.descent.weights}
        self.average = {name: weight.clone() for name, weight in self.trained.items() if recipe.ema}
        self.step = 0

    def losses(self, passes: list[Pass], learn: bool) -> dict[str, float]:
        """The mean losses of one batch, over all its passes in all processes. With `learn`, their gradients too."""
        totals: dict[str, Tensor] = {}  # read only at the end, since reading one waits for the GPU
        self.model.train(learn)
        for batch, seeds, share in passes:
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            counts = batch.clips[: len(batch.actions)].bincount().tolist()  # each clip's supervised decisions
            noises = [self.model.draw_noise(n, self.recipe.draws, g) for n, g in zip(counts, generators, strict=True)]
            noise = to_device(map_tensors(lambda *parts: torch.cat(parts), *noises), self.world.device)
            batch = to_device(batch, self.world.device)
            if learn and self.recipe.augment:
                batch = augment(batch, generators)
            with torch.set_grad_enabled(learn), precision(self.world.device, self.dtype):
                losses = self.model(batch, noise)
            if learn:
                (share * losses["loss"]).backward()
            for name, value in losses.items():
                totals[name] = totals.get(name, 0) + share * value.detach().double()
        return dict(zip(totals, self.world.add(list(map(float, totals.values()))), strict=True))

    def learn(self, passes: list[Pass]) -> dict[str, float]:
        self.step += 1
        losses, rate = self.losses(passes, learn=True), self.recipe.rate(self.step)
        self.world.add_gradients(list(self.descent.weights.values()))
        gradient = self.descent.step(rate)
        if not math.isfinite(losses["loss"] + gradient):
            raise UserError(
                f"the loss became {losses['loss']:.3g} and its gradient {gradient:.3g} at step {self.step}. Any "
                f"earlier save in {self.folder} is untouched. Check the data, or start again with a lower --lr."
            )
        # The decay starts low, or a short run's average would be mostly its initial weights.
        decay = min(self.recipe.ema, (1 + self.step) / (10 + self.step))
        for name, average in self.average.items():
            average.lerp_(self.trained[name], 1 - decay)
        return {"step": self.step, **losses, "gradient": gradient, "rate": rate}

    def weights_to_resume(self) -> dict[str, Tensor]:
        """Frozen pretrained weights can be read from their files again. `tiny`'s stand-in has no other home."""
        weights = self.trained if self.recipe.pretrained else self.tensors
        return {f"weight/{name}": weights[name] for name in weights} | {
            f"average/{n}": t for n, t in self.average.items()
        }

    def save(self) -> None:
        state = gather(self.weights_to_resume() | self.descent.state(), self.world)
        if self.world.rank == 0:
            run.save_state(self.folder, state, id=self.run_id, step=self.step, training=self.checkpoint.training)
        del state
        self.export()

    def export(self) -> None:
        weights = gather(self.tensors | self.average, self.world)
        if self.world.rank == 0:
            self.checkpoint.training["step"] = self.step
            self.checkpoint.save(self.folder, lora.merge(weights))
        self.world.add([0])  # nobody leaves before it is written: torchrun would kill the rest

    def restore(self, saved: dict[str, Tensor], step: int) -> None:
        for name, tensor in self.weights_to_resume().items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise UserError(f"resume.safetensors in {self.folder} does not fit the model ({name}). Restore it.")
            tensor.copy_(placed_like(saved[name], tensor))
        self.descent.restore(saved, placed_like)
        self.step = step

    def fit(self, steps: Steps, held_out: Steps | None, save_every: int, report: Callable[[dict], object]) -> None:
        last, writes = self.recipe.steps, self.world.rank == 0
        metrics = run.metrics_until(self.folder, self.step) if writes else []
        started = time.monotonic() - (metrics[-1]["seconds"] if metrics else 0)
        if self.step == last:  # it may have been killed between the two files of its last save
            self.export()
        with (
            open(self.folder / "metrics.jsonl" if writes else os.devnull, "a", buffering=1) as log,
            closing(steps.load(range(self.step + 1, last + 1), steps.workers())) as batches,
            tqdm(total=last, initial=self.step, desc="training", disable=not writes) as bar,
            stop_requests() as stops,
        ):
            asked = time.monotonic()
            shown: dict[str, str] = {}
            for passes in batches:
                waited = time.monotonic() - asked
                line = self.learn(passes)
                line["waiting"] = round(waited / (time.monotonic() - asked), 3)  # the share of the step spent on data
                if held_out and (self.step % math.ceil(last / HELD_OUT_TIMES) == 0 or self.step == last):
                    line["held_out"] = self.losses(next(held_out.load([0])), learn=False)["action"]  # always one batch
                line["seconds"] = round(time.monotonic() - started, 2)
                metrics.append(line)
                log.write(json.dumps(line) + "\n")
                report(line)
                shown |= {name: f"{line[name]:.4f}" for name in ("loss", "held_out") if name in line}
                bar.set_postfix(shown, refresh=False)
                bar.update()

                (stopping,) = self.world.add([len(stops)])  # if any process was asked, all stop, at the same step
                if stopping or self.step % save_every == 0 or self.step == last:
                    self.save()
                if stopping:
                    bar.close()
                    print(f"Saved step {self.step}. To go on: --out {shlex.quote(str(self.folder))} --resume")
                    sys.exit(128 + (stops or [signal.SIGTERM])[0])
                asked = time.monotonic()
        if writes:
            plot_losses(metrics, self.folder / "loss.png")
            held = f" Action loss on held-out episodes: {metrics[-1]['held_out']:.4f}." if held_out else ""
            waiting = sum(line["waiting"] for line in metrics) / len(metrics)
            print(f"Trained for {last} steps, and waited for data for {waiting:.0%} of each.{held}")
