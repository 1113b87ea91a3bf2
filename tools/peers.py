"""The peers' side of `speed.py`, and the stopwatch that both sides use. It runs in lerobot's own environment."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones import vggt
from memory import Memory, MemoryConfig

TEXT = 50  # tokens: a LIBERO instruction with the state
BATCH = 8  # decisions in a training step
SHARE = {"cpu": 6, "cuda": 1}  # training takes 1 / this of the layers and of the vocabulary


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def typical_seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        started = clock()
        call()
        times.append(clock() - started)
    return statistics.median(times[1:])  # the first warms up


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@torch.no_grad()
def fill_randomly(model: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """Give values to a model that has only shapes, and `dtype` to its layers' matrices. Its own way takes minutes."""
    for layer in model.modules():
        if dtype and isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.data = layer.weight.data.to(dtype)
    values = 0.02 * torch.randn(2**20)
    for weight in model.to_empty(device="cpu").parameters():
        for piece in weight.view(-1).split(len(values)):
            piece.copy_(values[: len(piece)])
    for buffer in model.buffers():  # rotary periods and position numbers
        buffer.fill_(1)
    return model


def lerobot_pi05(device: str, dtype: torch.dtype, cameras: int, share: int = 1) -> tuple[Any, dict[str, Tensor]]:
    """The policy and one LIBERO sample. By default it would also compute an absent camera and 200 text slots."""
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.pi05 import PI05Config, PI05Policy

    views = {f"observation.images.{i}": PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for i in range(cameras)}
    config = PI05Config(input_features=views, dtype=dtype, chunk_size=10, n_action_steps=10, device="cpu")
    config.device = "meta"
    with torch.device("meta"):
        policy = PI05Policy(config)
        streams = policy.model.paligemma_with_expert
        streams.paligemma.lm_head = streams.gemma_expert.lm_head = None  # never used, and they would take memory
        language, tower = streams.paligemma.model.language_model, streams.paligemma.model.vision_tower
        for stack in (language, streams.gemma_expert.model, tower.encoder):
            del stack.layers[len(stack.layers) // share :]
        table = language.embed_tokens
        table.weight = nn.Parameter(table.weight[: len(table.weight) // share].clone())
    sample = {name: torch.rand(1, 3, 256, 256) for name in views} | {
        "observation.language.tokens": torch.ones(1, TEXT, dtype=torch.long),
        "observation.language.attention_mask": torch.ones(1, TEXT, dtype=torch.bool),
        "action": torch.zeros(1, 10, 7),
    }
    return fill_randomly(policy).to(device), {name: value.to(device) for name, value in sample.items()}


def fastest(call: Callable[[], object], device: str, dtype: torch.dtype, repeats: int) -> dict[str, float]:
    """lerobot keeps its vision tower in float32, unless its `use_amp` wraps the call in autocast."""
    times = {}
    for amp in {False, dtype == torch.bfloat16}:
        with torch.autocast(device, torch.bfloat16, enabled=amp, cache_enabled=False):
            times["use_amp" if amp else "plain"] = typical_seconds(call, repeats)
    return times


def pi05_decision(device: str, dtype: torch.dtype, cameras: int, repeats: int, compile: bool) -> dict[str, Any]:
    policy, sample = lerobot_pi05(device, dtype, cameras)
    times = fastest(lambda: policy.predict_action_chunk(sample), device, dtype, repeats)
    if compile:  # what its `compile_model` does
        policy.model.sample_actions = torch.compile(policy.model.sample_actions, mode=policy.config.compile_mode)
        compiled = fastest(lambda: policy.predict_action_chunk(sample), device, dtype, repeats)
        times |= {f"{setting}, compiled": seconds for setting, seconds in compiled.items()}
    return {"seconds": min(times.values()), "details": times}


def train_step(device: str, dtype: torch.dtype, cameras: int, repeats: int, compile: bool) -> dict[str, Any]:
    """Not compiled, and with no float32 master weights, no moving average and no augmentation."""
    policy, sample = lerobot_pi05(device, dtype, cameras, SHARE[device])
    batch = {name: value.repeat_interleave(BATCH, dim=0) for name, value in sample.items()}
    optimiser = torch.optim.AdamW(policy.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        loss, _ = policy(batch)
        with torch.autocast(device, enabled=False):
            loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()

    times = {setting: seconds / BATCH for setting, seconds in fastest(step, device, dtype, repeats).items()}
    return {"seconds": min(times.values()), "details": times}


@torch.no_grad()
def additions(device: str, dtype: torch.dtype, cameras: int, repeats: int, compile: bool) -> dict[str, Any]:
    """What a user would add to that pi0.5: VGGT on the whole window, and retrieval from stored tokens.

    These are our modules, run as the official VGGT code runs: under autocast, and with torch's fused attention.
    """

    def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)

    with torch.device("meta"):
        geometry, memory = vggt.VGGT(vggt.VGGTConfig()), Memory(MemoryConfig(), 2048)
    geometry, memory = fill_randomly(geometry, dtype).to(device), fill_randomly(memory, dtype).to(device)
    window = torch.rand(4, 3, 512, 512, device=device)
    tokens = torch.randn(17, 256 * (cameras + 1), 2048, device=device)
    rows = torch.arange(16, device=device)
    calls = {
        "VGGT": lambda: geometry.aggregate(geometry.encoder(window)[None]),
        "retrieval": lambda: memory(tokens[:1], memory.write(tokens[1:], rows), rows[None]),
    }
    with (
        mock.patch("backbones.vggt.attention", fused),
        mock.patch("memory.attention", fused),
        torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16),
    ):
        times = {name: typical_seconds(call, repeats) for name, call in calls.items()}
    return {"seconds": sum(times.values()), "details": times}


if __name__ == "__main__":
    name, device, dtype, threads, *settings = json.loads(sys.argv[1])
    torch.set_num_threads(threads)
    print(json.dumps(globals()[name](device, getattr(torch, dtype), *settings) | {"peak_gib": peak_gib()}))
