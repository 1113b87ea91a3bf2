"""Where and in what precision the model runs. Both are applied from outside, so the model files stay plain maths."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def precision(device: torch.device) -> torch.autocast:
    """Matrix products in bfloat16 on the GPUs that have it; the weights stay float32. Most CPUs only emulate it."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16 if native else None, enabled=native)


def map_tensors(function: Callable[..., Tensor], *values: Any) -> Any:
    """Apply `function` tensor by tensor, across nested named tuples of one kind, such as `State` or `Batch`."""
    if isinstance(values[0], Tensor):
        return function(*values)
    return type(values[0])(*(map_tensors(function, *fields) for fields in zip(*values, strict=True)))


def to_device(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)
