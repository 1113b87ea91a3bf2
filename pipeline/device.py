"""Where and in what precision the model runs. Both are applied from outside, so the model files stay plain maths."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stvla import Config

LARGE_WIDTH = 512


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def is_large(config: Config) -> bool:
    """Whether matrix products take most of the time. In a small model, Python does."""
    return config.gemma.width >= LARGE_WIDTH


def compute_dtype(device: torch.device, config: Config) -> torch.dtype:
    """bfloat16 for a large model, where the hardware has it. Emulated, it is far slower than float32."""
    if not is_large(config):
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matrix products in `dtype`. Norms, and the residual streams of the backbones, stay in float32."""
    # No cache of the cast weights, which would hold a second copy of the whole model.
    return torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False)


def cast_frozen(model: nn.Module, dtype: torch.dtype) -> None:
    """Keep frozen matrices in the dtype that they are used in. That halves their memory, and changes no result."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(dtype)


def map_tensors(function: Callable[..., Tensor], *values: Any) -> Any:
    """Apply `function` tensor by tensor, across nested named tuples of one kind, such as `State` or `Batch`."""
    if isinstance(values[0], Tensor):
        return function(*values)
    return type(values[0])(*(map_tensors(function, *fields) for fields in zip(*values, strict=True)))


def to_device(value: Any, device: torch.device) -> Any:
    # From the CPU. A blocking copy would first wait for all the work that the GPU has queued.
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), value)
