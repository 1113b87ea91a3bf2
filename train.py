"""Train STVLA.

    python train.py                                          # the quickstart, on the built-in world
    python train.py --data my/recordings
    torchrun --nproc-per-node 8 train.py --bench libero      # the paper's experiment

`train` reads from top to bottom: a recipe, access to the weights, the data, the model, and the loop.
"""

import dataclasses
import hashlib
import importlib.util
import math
import shlex
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from huggingface_hub import cached_assets_path

import collect
import quickstart
from envs import benchmark
from pipeline import hub
from pipeline.checkpoint import Checkpoint
from pipeline.data import sources
from pipeline.data.demos import read_episode
from pipeline.data.episode import Episode
from pipeline.data.keys import Keys
from pipeline.errors import UserError, short_errors
from pipeline.pretrained import read_tokenizer
from pipeline.prompt import Words
from pipeline.training import lora, parallel, run, scratch, start
from pipeline.training.clips import Clips
from pipeline.training.footprint import check_room, estimate
from pipeline.training.loader import Steps
from pipeline.training.loop import Trainer
from pipeline.training.options import Options
from pipeline.training.recipes import choose_preset, choose_recipe
from stvla import PRESETS


def get_episodes(options: Options, name: str, pretrained: bool) -> tuple[list[Episode], list[Episode]]:
    """Those to train on, and those held out. None of our own scripted ones are: the simulator is their test."""
    bench, keys = benchmark(name), Keys(options.cameras, options.state, options.action)
    if not options.data and not (bench.data and (pretrained or name not in collect.EXPERTS)):
        paths = collect.collect(collect.Options(name, options.tasks))
        return sources.read(list(map(str, paths)), bench, keys), []

    episodes = sources.read(options.data or bench.data, bench, keys)
    if options.tasks:
        wanted = {(task.name, task.instruction) for task in bench.select(options.tasks)} if bench.simulator else set()
        wanted = wanted or {(text, text) for text in options.tasks}
        # An episode goes by its task's name where the simulator knows that, and otherwise by its instruction.
        known = {task.name for task in bench.env.tasks()} if bench.simulator else set()
        label = {each: each.task if each.task in known else each.instruction(0) for each in episodes}
        if absent := [task for task, text in wanted if not {task, text} & set(label.values())]:
            raise UserError(f"the data have no episode of {min(absent)!r}. Add some, or change --tasks.")
        labels = {text for pair in wanted for text in pair}
        episodes = [each for each in episodes if label[each] in labels]
    return sources.hold_out(episodes)


def with_depth(clips: Clips) -> Clips:
    """What the geometry stand-in learns from: these data if they have depth, and otherwise the built-in world."""
    if all(episode.depth for episode in clips.episodes):
        return clips
    print("These data have no depth, so the geometry stand-in learns from the built-in world.")
    paths = collect.collect(collect.Options(episodes=scratch.SCENES, out=cached_assets_path("stvla", "demos", "1")))
    episodes = [read_episode(path) for path in paths]
    robot = replace(clips.preprocessor, cameras=tuple(episodes[0].cameras), stride=episodes[0].spacing)
    return Clips(episodes, robot, clips.length)


def train(options: Options, world: parallel.World | None = None) -> tuple[Path, dict[str, Any]]:
    """Returns the run's folder, and the checkpoint's record of its training."""
    world = world or parallel.World(parallel.best_device())
    record: dict[str, Any] = {"id": world.agree(uuid.uuid4().hex[:12])}
    if options.resume:
        if options.out is None:
            raise UserError("--resume needs --out, the folder of the run to go on with.")
        record = run.read_record(options.out)
        options = options.continuing(record["options"])
    elif options.out:
        run.check_free(options.out)
    sources.check_outside(options.out or Path("runs"), options.data)
    if options.wandb and not importlib.util.find_spec("wandb"):
        raise UserError("--wandb needs its package. Run pip install wandb")

    # 1. The recipe.
    name = options.bench or sources.own_bench(options.data)
    bench = benchmark(name)
    earlier = Checkpoint.load(options.init, name, tokenizer=options.tokenizer) if options.init else None
    preset, reason = choose_preset(options.preset or record.get("preset"), name, options.lora)
    if earlier:
        preset, reason = earlier.training["preset"], f"as {options.init} is"
        if options.preset not in (None, preset):
            raise UserError(f"{options.init} is a {preset} model. Leave out --preset.")
    print(f"Preset {preset}: {reason}.", flush=True)
    recipe = choose_recipe(preset, name, options.tasks)
    options.check(recipe.pretrained)
    recipe = replace(
        recipe,
        steps=options.steps or recipe.steps,
        batch=options.batch or recipe.batch,
        peak_rate=recipe.peak_rate if options.lr is None else options.lr,
        prompt=options.prompt or (earlier.preprocessor.prompt_format if earlier else recipe.prompt),
    )
    config = start.ablated(earlier.model.config if earlier else PRESETS[preset], PRESETS[preset], options)

    # 2. Will it fit, and can the pretrained files be had? Both are asked before any long download.
    needed = ["vggt"] * bool(config.spatial and not (earlier and earlier.model.config.spatial))
    needed = (needed if earlier else ["tokenizer", *needed, "pi05"]) if recipe.pretrained else []
    files = {key: (getattr(options, key) or hub.DEFAULTS[key][0], hub.DEFAULTS[key][1]) for key in needed}
    for source, filename in files.values():
        hub.check_access(source, filename)  # if one cannot, we stop: never random weights
    if recipe.pretrained:
        cameras = len(options.cameras or bench.cameras) or config.cameras
        guess = estimate(replace(config, cameras=cameras), recipe, options.clip, options.lora, world)
        print(f"Plan: {guess.trainable:,} trainable and {guess.frozen:,} frozen parameters")
        check_room(guess, options.lora, world)

    # 3. The data, and the conventions that follow from them.
    with world.in_turn():
        episodes, held_out = get_episodes(options, name, recipe.pretrained)
        paths = {key: hub.locate(*file) for key, file in files.items()}
    bench = bench.at(episodes[0].fps, options.stride)
    for episode in episodes + held_out:
        if name != "custom" and episode.bench not in (None, name):
            raise UserError(f"{episode.name} shows {episode.bench}, and this run is {name}. Change --bench or --data.")
    sources.check_stride(episodes + held_out, bench.stride)
    tasks = sources.describe(episodes, held_out, bench)
    data = hashlib.sha256("".join(episode.fingerprint() for episode in episodes).encode()).hexdigest()
    if record.get("data", data) != data:
        raise UserError(
            f"the data have changed since this run began. Put them back, or start anew with --init {options.out}."
        )
    if not (earlier and earlier.model.config.spatial):  # inherited spatial weights fix the grid of patches
        fitted = start.fit_to_cameras(config, episodes[0], recipe.pretrained)
        config = replace(config, vggt=fitted.vggt) if earlier else fitted
    words = read_tokenizer(paths["tokenizer"]) if "tokenizer" in paths else Words([])
    preprocessor = start.conventions(
        episodes, config, bench, recipe, options, earlier.preprocessor.tokenizer if earlier else words
    )
    config, clips = preprocessor.config, Clips(episodes, preprocessor, options.clip)
    if recipe.pretrained:  # now that the pictures' sizes and the episodes' lengths are known
        longest = max(len(episode.decisions(bench.stride)) for episode in episodes)
        plan = estimate(config, recipe, options.clip, options.lora, world, longest)
        recompute = check_room(plan, options.lora, world)
        gib, fate = (plan.least, "recomputed") if recompute else (plan.fastest, "kept")
        print(f"This takes about {gib:.0f} GiB per process, with activations {fate}")

    folder = options.out or world.agree(run.new_folder(f"{name}-{preset}") if world.rank == 0 else None)
    record |= {"preset": preset, "data": data, "options": options.record()}
    with (
        run.claimed(folder, options.resume, world),
        run.reporting(options.wandb if world.rank == 0 else None, folder, record) as report,
    ):
        print(f"Run folder: {folder}", flush=True)
        saved, progress = run.load_state(folder, record["id"])
        if progress["step"] > recipe.steps:
            raise UserError(f"this run is at step {progress['step']} already. Pass --steps with more than that.")
        if world.rank == 0:
            run.write_record(folder, record)
        training = progress.get("training", {}) | {  # the checkpoint's record of where it came from
            "bench": name,
            "tasks": tasks,
            "instructions": sorted({episode.instruction(0) for episode in episodes}),
            "demonstrations": len(episodes),
            "held_out": [episode.fingerprint() for episode in held_out],
            "keys": dataclasses.asdict(Keys(options.cameras, options.state, options.action)),
            "fps": bench.fps,
            "start_state": start.typical_start(episodes),
            "preset": preset,
            "weights": {key: source for key, (source, _) in files.items()}
            | ({"init": options.init} if earlier else {}),
            "recipe": dataclasses.asdict(recipe),
            "lora": options.lora,
            "seed": options.seed,
            "clip": options.clip,
        }

        # 4. The model.
        torch.manual_seed(options.seed)
        model, inherited = start.load_model(config, recipe.pretrained, paths, earlier, options.init)
        if not recipe.pretrained and not saved:
            rng = np.random.default_rng(options.seed)
            if not earlier:
                scratch.initialise(model, clips, rng, recipe.colour_cues)
            if config.spatial and "vggt" not in inherited:
                with world.in_turn():
                    scenes = with_depth(clips)
                steps, vggt = math.ceil(min(recipe.steps, 2400) / 4), model.vggt.to(world.device)
                training["stand_in"] = scratch.train_stand_in(vggt, scenes, config.spatial.frames, steps, rng)
        if recipe.colour_cues:  # in a resumed run too. `scratch.smooth_filters` says why.
            model.siglip.patch_embedding.requires_grad_(False)
        if options.lora:
            lora.attach(model)
        trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        frozen = sum(weight.numel() for weight in model.parameters()) - trainable
        print(
            f"Model: {trainable:,} trainable and {frozen:,} frozen parameters, from {training['weights'] or 'scratch'}"
        )
        if memory := config.memory:
            span = "the whole episode" if memory.extended else f"the last {memory.capacity * bench.stride} steps"
            print(f"Memory: {memory.capacity} entries, from {span}")
        if recipe.pretrained:
            parallel.tune(model, world.device, recompute, options.compile)
        parallel.distribute(model, world, shard=recipe.pretrained and not options.lora)

        # 5. The loop.
        trainer = Trainer(Checkpoint(model, preprocessor, training), recipe, world, folder, record["id"])
        if saved:
            trainer.restore(saved, progress["step"])
            print(f"Resuming after step {trainer.step} of {recipe.steps}")
        del saved, earlier
        tests = Steps(Clips(held_out, preprocessor, options.clip), recipe, 0, world) if held_out else None
        trainer.fit(Steps(clips, recipe, options.seed, world), tests, options.save_every, report)
    return folder, training


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, config=(tyro.conf.FlagCreatePairsOff,))
    with parallel.joined() as world:
        folder, training = train(options, world)
    if world.rank > 0:
        return
    if training["bench"] == "tabletop":  # scoring it takes only a minute
        quickstart.show(folder, training["tasks"])
    else:
        data = [] if benchmark(training["bench"]).simulator else ["--data", *run.read_record(folder)["options"]["data"]]
        command = shlex.join(["python", "eval.py", "--ckpt", str(folder), *data])
        print(f"Saved the checkpoint and loss.png. Next: {command}")


if __name__ == "__main__":
    main()
