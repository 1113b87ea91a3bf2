"""How much memory a run will take, worked out from shapes before anything is downloaded or loaded."""

import math
import os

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


def activations(config: Config, decisions: int, size: int) -> float:
    """Bytes, for one pass. `size` is that of a number that goes through a matrix product."""
    gemma, siglip, vggt = config.gemma, config.siglip, config.vggt
    visual = config.cameras * siglip.patches
    entry = visual + (config.spatial.tokens if config.spatial else 0)
    capacity = config.memory.capacity if config.memory else 0
    # Each layer keeps its float32 input. One at a time is run again, and then holds six tensors as wide as its MLP.
    kept = 4 * (entry + TEXT_TOKENS) * gemma.width * gemma.depth + 4 * visual * siglip.width * siglip.depth
    running = 6 * size * (entry + TEXT_TOKENS) * gemma.mlp_dim
    # Each decision has the keys and values of its whole bank, in each retrieval layer and once more as gradients.
    bank = 2 * size * capacity * entry * gemma.width * (config.memory.depth + 1 if config.memory else 0)
    # VGGT runs first, on every entry's window, and keeps nothing but its output.
    tokens = (decisions + capacity) * math.prod(vggt.grid) * (config.spatial.frames if config.spatial else 0)
    return max(decisions * (kept + running + bank), tokens * (2 * size * vggt.mlp_dim + 24 * vggt.width))


def estimate(config: Config, recipe: Recipe, clip: int, adapt: bool, world: World) -> tuple[int, int, float]:
    """The trainable parameters, the frozen ones, and the GiB that each process needs on its device."""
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
    return trainable, frozen, (state + weights + activations(config, decisions, size)) / GIB


def check_room(config: Config, recipe: Recipe, clip: int, adapt: bool, world: World) -> None:
    trainable, frozen, needed = estimate(config, recipe, clip, adapt, world)
    if world.device.type == "cuda":
        available = torch.cuda.mem_get_info(world.device)[0] / GIB
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB / world.size
    print(f"Plan: {trainable:,} trainable and {frozen:,} frozen parameters, in about {needed:.0f} GiB per process")
    if needed > available:
        remedy = "a shorter --clip and --batch, or --no-spatial" if adapt else "--lora, or more GPUs under torchrun"
        raise UserError(
            f"this run needs about {needed:.0f} GiB, and the {world.device.type} device has {available:.0f}. "
            f"Use {remedy}, or --preset tiny."
        )
