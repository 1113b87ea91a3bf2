"""How much memory a run will take, worked out from shapes before anything is downloaded or loaded."""

import math
import os
from typing import NamedTuple

import torch

from pipeline.device import compute_dtype
from pipeline.errors import UserError
from pipeline.training import lora
from pipeline.training.parallel import World
from pipeline.training.recipes import Recipe
from stvla import STVLA, Config

GIB = 2**30
TEXT_TOKENS = 100  # a long prompt, with the state in it
OVERHEAD = 1.5 * GIB  # CUDA's context, workspaces and the allocator's slack
SAFE_SHARE = 0.8  # of the device's memory, which a run may plan to fill only for speed


def activations(config: Config, decisions: int, earlier: int, size: int, recompute: bool) -> float:
    """Bytes, for one pass and its `earlier` decisions. `size` is that of a number in a matrix product."""
    gemma, siglip, vggt = config.gemma, config.siglip, config.vggt
    visual = config.cameras * siglip.patches
    entry = visual + (config.spatial.tokens if config.spatial else 0)
    prefix = entry + TEXT_TOKENS
    # What one layer keeps for the backward pass: tensors as wide as its MLP, as its tokens, and its attention weights.
    language = prefix * (4 * size * gemma.mlp_dim + (16 + 8 * size) * gemma.width + (4 + size) * gemma.heads * prefix)
    vision = visual * (2 * size * siglip.mlp_dim + (8 + 9 * size) * siglip.width)
    if recompute:  # it keeps only its float32 input instead, and one layer at a time is run again
        kept = 4 * prefix * gemma.width * gemma.depth + 4 * visual * siglip.width * siglip.depth + language
    else:
        kept = language * gemma.depth + vision * siglip.depth
    bank = history = 0
    if memory := config.memory:
        # Each decision has the keys and values of its whole bank, in each retrieval layer and once more as gradients.
        bank = 2 * size * memory.capacity * entry * gemma.width * (memory.depth + 1)
        history = (decisions + earlier) * entry * gemma.width * (8 + 4 * size * memory.depth)  # and they come from this
    # VGGT runs first, on every entry's window, and keeps nothing but its output.
    tokens = (decisions + earlier) * math.prod(vggt.grid) * (config.spatial.frames if config.spatial else 0)
    return max(decisions * (kept + bank) + history, tokens * (2 * size * vggt.mlp_dim + 24 * vggt.width))


class Footprint(NamedTuple):
    trainable: int
    frozen: int
    least: float  # GiB on each process's device, if activations are recomputed
    fastest: float  # and if they are kept


def estimate(config: Config, recipe: Recipe, clip: int, adapt: bool, world: World, longest: int = 0) -> Footprint:
    """`longest` is the most decisions in an episode. The extended memory's clips encode all that came before them."""
    with torch.device("meta"):
        model = STVLA(config)
    if adapt:
        lora.attach(model)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters()) - trainable
    size = compute_dtype(world.device, config).itemsize
    # Float32 weights, gradients, AdamW's two moments and the moving average.
    state = 4.0 * (5 if recipe.ema else 4) * trainable
    if world.size > 1 and not adapt:  # sharded, but the text table and its gradient are whole while they are in use
        state = state / world.size + 3 * 4 * config.vocab_size * config.gemma.width
    decisions = max(min(recipe.per_pass or recipe.batch, recipe.batch), clip)
    # On a CPU, frozen float32 weights stay in their files, and the system caches as much of those as it can.
    weights = size * frozen + OVERHEAD if world.device.type == "cuda" else 0
    earlier = max(config.memory.capacity, longest * config.memory.extended) if config.memory else 0
    least, fastest = (state + weights + activations(config, decisions, earlier, size, again) for again in (True, False))
    # Among what is kept are the weights, cast for the matrix products. On a GPU, frozen ones are stored that way.
    cast = size * (trainable if world.device.type == "cuda" else trainable + frozen)
    return Footprint(trainable, frozen, least / GIB, (fastest + cast) / GIB)


def check_room(footprint: Footprint, adapt: bool, world: World) -> bool:
    """Refuses a run that cannot fit. Returns whether it has to recompute activations."""
    if world.device.type == "cuda":
        available = torch.cuda.mem_get_info(world.device)[0] / GIB
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB / world.size
    if footprint.least > available:
        remedy = "a shorter --clip and --batch, or --no-spatial" if adapt else "--lora, or more GPUs under torchrun"
        raise UserError(
            f"this run needs about {footprint.least:.0f} GiB, and the {world.device.type} device has {available:.0f}. "
            f"Use {remedy}, or --preset tiny."
        )
    return footprint.fastest > SAFE_SHARE * available
