"""Train STVLA.

    python train.py                   # the quickstart, on the built-in world
    python train.py --bench libero

Chooses a preset, gets demonstrations, builds the model, trains it on clips, and writes a folder that `eval.py` takes.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from tqdm import trange

import collect
import quickstart
from envs import benchmark
from pipeline.checkpoint import Checkpoint
from pipeline.clips import Clips
from pipeline.demos import Episode, read_episode, read_folders
from pipeline.device import best_device, precision, to_device
from pipeline.errors import UserError, at_least, short_errors
from pipeline.figures import plot_losses
from pipeline.optim import Descent
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.pretrained import load_pi05, load_vggt, locate, read_tensors, read_tokenizer
from pipeline.prompt import PromptFormat, Tokenizer, Words
from pipeline.recipes import RECIPES, Recipe, choose_preset
from pipeline.scratch import initialise, train_stand_in
from stvla import PRESETS, STVLA, Config

RELEASED = {  # option: (its default, the file to take from there)
    "tokenizer": ("google/paligemma-3b-pt-224", "tokenizer.model"),
    "vggt": ("facebook/VGGT-Omega", "vggt_omega_1b_512.pt"),
    "pi05": ("lerobot/pi05_base", "model.safetensors"),
}


@dataclass(frozen=True)
class Options:
    """Train STVLA, and write a checkpoint that eval.py takes."""

    bench: str = "tabletop"
    """The benchmark: tabletop, which is built in, or libero."""
    preset: Literal["tiny", "paper"] | None = None
    """Default: paper where the GPU can hold it, tiny elsewhere."""
    tasks: tuple[str, ...] = ()
    """Task or suite names. Default: all that the data have."""
    data: tuple[Path, ...] = ()
    """Folders that collect.py wrote. Default: make scripted demonstrations in demos/, or reuse them."""
    steps: int | None = None
    """Default: the preset's."""
    seed: int = 0
    """Sets the initial weights, the batches and the noise."""
    out: Path | None = None
    """A new or empty folder. Default: runs/BENCH-PRESET-NUMBER."""
    no_memory: bool = False
    """Ablation: no bank."""
    no_spatial: bool = False
    """Ablation: no VGGT and no spatial tokens."""
    beta: float | None = None
    """Ablation: the strength of the retrieval bias. Default: 0.5."""
    frames: int | None = None
    """Ablation: the frames in the geometry window. Default: 4."""
    capacity: int | None = None
    """Ablation: the entries in the bank. Default: 16."""
    clip: int = 8
    """Decisions per clip. Long clips cost less per decision, and short ones vary more."""
    prompt: PromptFormat | None = None
    """How the robot's state reaches the model. Default: token for tiny, state for paper."""
    pi05: str | None = None
    """For paper: pi0.5's weights, as a path or hub id. Default: lerobot/pi05_base."""
    vggt: str | None = None
    """For paper: VGGT-Omega's weights. Default: facebook/VGGT-Omega."""
    tokenizer: str | None = None
    """For paper: PaliGemma's tokenizer. Default: google/paligemma-3b-pt-224."""


def check(options: Options, recipe: Recipe) -> None:
    """Refuse bad options now, and not after ten minutes of collecting."""
    at_least(0, seed=options.seed, beta=options.beta)
    at_least(1, steps=options.steps, frames=options.frames, capacity=options.capacity, clip=options.clip)
    for names, switched_off, reason in [
        (["beta", "capacity"], options.no_memory, "--no-memory"),
        (["frames", "vggt"], options.no_spatial, "--no-spatial"),
        (["pi05", "vggt", "tokenizer"], not recipe.pretrained, "the tiny preset"),
    ]:
        for name in names:
            if switched_off and getattr(options, name) is not None:
                raise UserError(f"--{name} has no effect with {reason}. Leave it out.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("training on several processes is not implemented. Run one, with python train.py.")
    if options.out and options.out.exists() and any(options.out.iterdir()):
        raise UserError(f"{options.out} is not empty, and a run is never overwritten. Pass another --out.")


def get_episodes(options: Options) -> list[Episode]:
    bench = benchmark(options.bench)
    if not options.data:
        episodes = [read_episode(path) for path in collect.collect(collect.Options(options.bench, options.tasks))]
    else:
        episodes = read_folders(options.data)
        if options.tasks:
            wanted = {task.name for task in bench.select(options.tasks)}
            episodes = [episode for episode in episodes if episode.task in wanted]
            if absent := wanted - {episode.task for episode in episodes}:
                raise UserError(f"--data has no demonstration of {min(absent)}. Collect some, or change --tasks.")
    for episode in episodes:
        if (episode.bench, episode.stride) != (options.bench, bench.stride):
            raise UserError(
                f"{episode.path} shows {episode.bench} at stride {episode.stride}, and this run is {options.bench} at "
                f"stride {bench.stride}. Move it away, and collect again."
            )
    return episodes


def with_depth(clips: Clips) -> Clips:
    """What the geometry stand-in learns from: these data if they have depth, and otherwise the built-in world."""
    if all(episode.has_depth for episode in clips.episodes):
        return clips
    print("These data have no depth, so the geometry stand-in learns from the built-in world.")
    episodes = get_episodes(Options("tabletop"))
    return Clips(episodes, replace(clips.preprocessor, cameras=episodes[0].cameras), clips.length)


def configure(options: Options, preset: str, recipe: Recipe, example: Episode, tokenizer: Tokenizer) -> Config:
    """The preset's sizes, fitted to the robot and changed by the ablation options."""
    base = PRESETS[preset]
    assert base.spatial and base.memory
    spatial = replace(base.spatial, frames=options.frames or base.spatial.frames)
    beta = base.memory.beta if options.beta is None else options.beta
    memory = replace(base.memory, beta=beta, capacity=options.capacity or base.memory.capacity)
    # Pretrained weights fix the widths of the actions and the vocabulary. From scratch, we take just what is needed.
    action_dim = base.expert.action_dim if recipe.pretrained else example.actions.shape[1]
    if not recipe.pretrained:  # nor do we enlarge small pictures, which would add tokens and no information
        side = min(base.siglip.image_size, max(example.images(example.cameras[0]).shape[1:3]))
        side = math.ceil(side / base.siglip.patch_size) * base.siglip.patch_size
        base = replace(
            base, siglip=replace(base.siglip, image_size=side), vggt=replace(base.vggt, image_size=(side, side))
        )
    return replace(
        base,
        expert=replace(base.expert, action_dim=action_dim, horizon=benchmark(options.bench).horizon),
        spatial=None if options.no_spatial else spatial,
        memory=None if options.no_memory else memory,
        vocab_size=base.vocab_size if recipe.pretrained else tokenizer.vocab_size(),
        cameras=len(example.cameras),
        state_dim=example.states.shape[1] if recipe.prompt == "token" else 0,
    )


def new_folder(name: str) -> Path:
    """The first free runs/NAME-NUMBER. Creating it is what claims it, so two runs never get the same one."""
    for number in itertools.count(1):
        folder = Path("runs") / f"{name}-{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def fit(model: STVLA, clips: Clips, recipe: Recipe, seed: int, folder: Path) -> list[dict[str, float]]:
    """The training loop. Writes one line of metrics.jsonl per step, and returns them all."""
    device = model.projector.weight.device
    descent = Descent(model, muon=not recipe.pretrained, weight_decay=recipe.weight_decay)
    metrics, start = [], time.monotonic()
    with (folder / "metrics.jsonl").open("x", buffering=1) as log, trange(1, recipe.steps + 1, desc="training") as bar:
        for step in bar:
            rng = np.random.default_rng([seed, step])  # a step's clips depend on nothing else
            line: dict[str, float] = {"step": step}
            for _ in range(recipe.passes):
                batch = to_device(clips.batch(clips.draw(rng, recipe.clips)), device)
                with precision(device):
                    losses = model(batch, recipe.draws)
                (losses["loss"] / recipe.passes).backward()
                for name, value in losses.items():
                    line[name] = line.get(name, 0) + value.item() / recipe.passes
            if not math.isfinite(line["loss"]):
                raise UserError(f"the loss became {line['loss']} at step {step}. Check the data, or change --seed.")
            descent.step(recipe.rate(step))

            metrics.append(line | {"rate": recipe.rate(step), "seconds": round(time.monotonic() - start, 2)})
            log.write(json.dumps(metrics[-1]) + "\n")
            bar.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
    return metrics


def train(options: Options) -> tuple[Path, list[str]]:
    """Returns the run's folder, and the tasks that it was trained on."""
    preset, reason = choose_preset(options.preset, options.bench)
    print(f"Preset {preset}: {reason}.", flush=True)
    recipe = RECIPES.get(f"{preset}/{options.bench}", RECIPES[preset])
    check(options, recipe)
    recipe = replace(recipe, steps=options.steps or recipe.steps, prompt=options.prompt or recipe.prompt)
    bench = benchmark(options.bench)

    # 1. Pretrained files, the small and the gated ones first. If one cannot be had, we stop: never random weights.
    files, sources = {}, {}
    if recipe.pretrained:
        for name, (default, filename) in RELEASED.items():
            if name != "vggt" or not options.no_spatial:
                sources[name] = getattr(options, name) or default
                files[name] = locate(sources[name], filename)

    # 2. Data, and the conventions that follow from them.
    episodes = get_episodes(options)
    tasks = list(dict.fromkeys(episode.task for episode in episodes))
    print(f"Data: {len(episodes)} scripted demonstrations of {len(tasks)} tasks, {sum(map(len, episodes))} decisions")
    instructions = (episode.instruction for episode in episodes)
    tokenizer = read_tokenizer(files["tokenizer"]) if recipe.pretrained else Words.fit(recipe.prompt, instructions)
    config = configure(options, preset, recipe, episodes[0], tokenizer)
    preprocessor = Preprocessor(
        config,
        cameras=episodes[0].cameras,
        stride=bench.stride,
        state=Normaliser.fit(np.concatenate([episode.states for episode in episodes])),
        action=Normaliser.fit(np.concatenate([episode.actions for episode in episodes])),
        prompt_format=recipe.prompt,
        tokenizer=tokenizer,
    )
    clips = Clips(episodes, preprocessor, options.clip)

    # 3. The model.
    torch.manual_seed(options.seed)
    with best_device():
        model = STVLA(config)
    training: dict[str, Any] = {  # the checkpoint's record of where it came from
        "bench": options.bench,
        "tasks": tasks,
        "demonstrations": len(episodes),
        "preset": preset,
        "weights": sources,
        "recipe": dataclasses.asdict(recipe),
        "seed": options.seed,
        "clip": options.clip,
    }
    if recipe.pretrained:
        load_pi05(model, read_tensors(files["pi05"]))
        if config.spatial:
            load_vggt(model.vggt, read_tensors(files["vggt"]))
    else:
        rng = np.random.default_rng(options.seed)
        initialise(model, clips, rng)
        if config.spatial:
            steps = math.ceil(recipe.steps / 4)
            training["stand_in"] = train_stand_in(model.vggt, with_depth(clips), config.spatial.frames, steps, rng)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters()) - trainable
    print(f"Model: {trainable:,} trainable and {frozen:,} frozen parameters, from {sources or 'scratch'}")
    if config.memory:
        print(f"Memory: the last {config.memory.capacity} decisions, or {config.memory.capacity * bench.stride} steps")

    # 4. Train and save.
    folder = options.out or new_folder(f"{options.bench}-{preset}")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Run folder: {folder}", flush=True)
    metrics = fit(model, clips, recipe, options.seed, folder)
    Checkpoint(model, preprocessor, training).save(folder)
    plot_losses(metrics, folder / "loss.png")
    return folder, tasks


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, config=(tyro.conf.FlagCreatePairsOff,))
    folder, tasks = train(options)
    if options.bench == "tabletop":  # scoring it takes only a minute
        quickstart.show(folder, tasks, has_memory=not options.no_memory)
    else:
        print(f"Saved the checkpoint and loss.png. Next: python eval.py --ckpt {shlex.quote(str(folder))}")


if __name__ == "__main__":
    main()
