"""Where and in what precision the model runs. Both are applied from outside, so the model files stay plain maths."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on the GPUs that have it. Most CPUs only emulate it."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def precision(device: torch.device) -> torch.autocast:
    """Matrix products in the device's dtype. Norms, softmax and the residual stream stay in float32."""
    # No cache of the cast weights, which would hold a second copy of the whole model.
    return torch.autocast(device.type, torch.bfloat16, compute_dtype(device) == torch.bfloat16, cache_enabled=False)


def cast_frozen(model: nn.Module, device: torch.device) -> None:
    """Keep frozen matrices in the dtype that they are used in. That halves their memory, and changes no result."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(compute_dtype(device))


def map_tensors(function: Callable[..., Tensor], *values: Any) -> Any:
    """Apply `function` tensor by tensor, across nested named tuples of one kind, such as `State` or `Batch`."""
    if isinstance(values[0], Tensor):
        return function(*values)
    return type(values[0])(*(map_tensors(function, *fields) for fields in zip(*values, strict=True)))


def to_device(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)
