"""The model that a run starts from: its sizes, fitted to the robot, and its first weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from envs import Benchmark
from pipeline.checkpoint import Checkpoint
from pipeline.data.episode import Episode
from pipeline.data.keys import dimensions
from pipeline.errors import UserError
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.pretrained import Tensors, assign, load_pi05, load_vggt, read_tensors
from pipeline.prompt import Words
from pipeline.training.options import Options
from pipeline.training.recipes import Recipe
from stvla import STVLA, Config


def ablated(config: Config, preset: Config, options: Options) -> Config:
    """`config` with both of STVLA's parts, except as the ablation options say."""
    spatial, memory = config.spatial or preset.spatial, config.memory or preset.memory
    assert spatial and memory
    spatial = replace(spatial, frames=options.frames or spatial.frames)
    beta = memory.beta if options.beta is None else options.beta
    extended = options.memory == "extended" if options.memory else memory.extended
    memory = replace(memory, beta=beta, capacity=options.capacity or memory.capacity, extended=extended)
    return replace(
        config, spatial=None if options.no_spatial else spatial, memory=None if options.no_memory else memory
    )


def fit_to_cameras(config: Config, episode: Episode, pretrained: bool) -> Config:
    height, width = next(iter(episode.cameras.values()))([0]).shape[1:3]
    siglip, vggt = config.siglip, config.vggt
    patches = math.prod(vggt.grid)
    if not pretrained:  # do not enlarge small pictures, which would add tokens and no information
        side = min(siglip.image_size, math.ceil(max(height, width) / siglip.patch_size) * siglip.patch_size)
        siglip, patches = replace(siglip, image_size=side), (side // vggt.patch_size) ** 2
    # VGGT: about as many patches as in a square picture, laid out in the head camera's own shape, up to 2 to 1.
    columns = math.sqrt(patches * np.clip(width / height, 0.5, 2))
    size = round(patches / columns) * vggt.patch_size, round(columns) * vggt.patch_size
    return replace(config, siglip=siglip, vggt=replace(vggt, image_size=size))


def statistics(episodes: Sequence[Episode], delta: Sequence[int], horizon: int) -> tuple[Normaliser, Normaliser, tuple]:
    """True quantiles over all frames: of the state, and of the actions as the model will see them.

    Also returns the `delta` dimensions that move. One that never does stays absolute, or it would follow the measured
    state wherever that sags.
    """
    states, actions = (np.concatenate([getattr(each, name) for each in episodes]) for name in ("states", "actions"))
    low, high = (list(bound) for bound in vars(Normaliser.fit(actions)).values())
    moving = tuple(index for index in delta if high[index] > low[index])
    if moving:
        starts = np.cumsum([0, *(len(each.actions) for each in episodes)])
        now = np.concatenate([s + e.spacing * np.arange(len(e.states)) for s, e in zip(starts, episodes, strict=False)])
        last = np.repeat(starts[1:] - 1, [len(each.states) for each in episodes])
        for index in moving:  # one at a time, as there are H times as many of these as there are frames
            chunks = [actions[np.minimum(now + ahead, last), index] - states[:, index] for ahead in range(horizon)]
            (low[index],), (high[index],) = vars(Normaliser.fit(np.concatenate(chunks)[:, None])).values()
    return Normaliser.fit(states), Normaliser(low, high), moving


def conventions(
    episodes: Sequence[Episode], config: Config, bench: Benchmark, recipe: Recipe, options: Options, words: Any
) -> Preprocessor:
    """Fit the model's widths, the statistics and `tiny`'s vocabulary to the data."""
    state_dim, action_dim = episodes[0].states.shape[1], episodes[0].actions.shape[1]
    if recipe.pretrained and action_dim > config.expert.action_dim:
        raise UserError(f"pi0.5 takes 32 action values, and these data have {action_dim}. Pass --action 'NAME[0:32]'.")
    texts = {text for episode in episodes for text in episode.instructions.values()}
    if isinstance(words, Words):
        words = Words(dict.fromkeys(words.vocabulary + Words.fit(recipe.prompt, texts).vocabulary))
    # Pretrained weights fix the widths of the actions and the vocabulary. From scratch, we take just what is needed.
    config = replace(
        config,
        expert=replace(
            config.expert, horizon=bench.horizon, **({} if recipe.pretrained else {"action_dim": action_dim})
        ),
        vocab_size=config.vocab_size if recipe.pretrained else words.vocab_size(),
        cameras=len(episodes[0].cameras),
        state_dim=state_dim if recipe.prompt == "token" else 0,
    )
    asked = dimensions(bench.delta if options.delta is None else options.delta, min(state_dim, action_dim))
    state, action, delta = statistics(episodes, asked, bench.horizon)
    if still := [index for index in range(action_dim) if action.low[index] == action.high[index]]:
        print(f"Action values {still} never change in the data, so the policy will keep them as they are there.")
    pre = Preprocessor(config, tuple(episodes[0].cameras), bench.stride, state, action, recipe.prompt, words, delta)
    pre.prompt(list(texts), np.tile(state.high, (len(texts), 1)))  # refuses a prompt that is too long, now
    return pre


def typical_start(episodes: Sequence[Episode]) -> list[float]:
    """Where a real robot should begin. It is a pose that was recorded, as an average of poses may be unsafe."""
    starts = np.stack([episode.states[0] for episode in episodes])
    return starts[np.abs(starts - np.median(starts, axis=0)).sum(axis=1).argmin()].tolist()


def without_backbones(config: Config) -> STVLA:
    """A model in which only STVLA's own parts have initial values. The rest has shapes, and waits for its file."""
    with torch.device("meta"):
        model = STVLA(config)
    hollow = {name: replace(getattr(config, name), depth=0) for name in ("siglip", "gemma", "expert")}
    donor = STVLA(replace(config, **hollow, vggt=replace(config.vggt, depth=0, encoder_depth=0), vocab_size=1))
    for name in ("spatial", "memory", "state_proj"):
        if hasattr(model, name):
            setattr(model, name, getattr(donor, name))
    return model


def inherit(model: STVLA, earlier: STVLA, source: str) -> list[str]:
    """Take over each part that an earlier checkpoint has too. Returns their names."""
    parts = [name for name, _ in model.named_children() if hasattr(earlier, name)]
    if "memory" in parts and type(model.memory) is not type(earlier.memory):  # another kind starts afresh
        parts.remove("memory")
    if (extra := model.config.vocab_size - earlier.config.vocab_size) > 0:  # new words start from zero
        table = earlier.gemma.embed_tokens
        table.weight = torch.nn.Parameter(F.pad(table.weight.detach(), (0, 0, 0, extra)))
    for name in parts:
        tensors: Tensors = earlier.get_submodule(name).state_dict()
        try:
            assign(model.get_submodule(name), tensors, name)
        except UserError:
            raise UserError(f"the {name} of {source} was sized for another robot. Train without --init.") from None
    return parts


def load_model(
    config: Config, pretrained: bool, paths: Mapping[str, Path], earlier: Checkpoint | None, name: str | None
) -> tuple[STVLA, list[str]]:
    """The model with all that an earlier checkpoint and the pretrained files give, and the parts from the former."""
    model = without_backbones(config) if pretrained else STVLA(config)
    inherited = inherit(model, earlier.model, str(name)) if earlier else []
    if "pi05" in paths:
        load_pi05(model, read_tensors(paths["pi05"]))
    if "vggt" in paths:
        load_vggt(model.vggt, read_tensors(paths["vggt"]))
    return model, inherited
