"""LoRA: freeze a pretrained matrix W, and learn a change of low rank, W + up @ down (Hu et al. 2021).

The adapters hang on the model's own layers, as two more parameters and a hook. A checkpoint has them added into W,
so it is like any other, and acting costs nothing extra.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stvla import STVLA

RANK = 32


def add_low_rank(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + F.linear(F.linear(inputs[0], layer.get_parameter("down")), layer.get_parameter("up"))


def attach(model: STVLA) -> None:
    """Freeze pi0.5 and adapt its attention and MLPs. STVLA's own parts and the action projections train in full."""
    for part in (model.siglip, model.projector, model.gemma, model.expert):
        part.requires_grad_(False)
    model.expert.action_in_proj.requires_grad_(True)
    model.expert.action_out_proj.requires_grad_(True)
    for name, layer in model.named_modules():
        adapted = ".layers." in name and not name.endswith(".dense")  # not the expert's norms
        if isinstance(layer, nn.Linear) and adapted and not layer.weight.requires_grad:
            down = torch.randn(RANK, layer.in_features, device=layer.weight.device) * layer.in_features**-0.5
            layer.down = nn.Parameter(down)
            layer.up = nn.Parameter(down.new_zeros(layer.out_features, RANK))  # so that the change starts at zero
            layer.register_forward_hook(add_low_rank)


def merge(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a plain model that computes the same. In float32, as bfloat16 would round small changes away."""
    tensors = dict(tensors)
    for layer in [name.removesuffix(".down") for name in tensors if name.endswith(".down")]:
        up, down = tensors.pop(f"{layer}.up"), tensors.pop(f"{layer}.down")
        tensors[f"{layer}.weight"] = torch.addmm(tensors[f"{layer}.weight"].float(), up, down)
    return tensors
