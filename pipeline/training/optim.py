"""Optimisers: AdamW to fine-tune pi0.5, and Muon to train `tiny` from scratch in minutes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Momentum, after which every singular value of a matrix's update is set to about 1 (Jordan et al. 2024).

    A plain gradient is dominated by a few directions. Here the faint ones move as fast, such as the one that ties a
    small object to an action. This is the update of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`. That class
    works in bfloat16, a matrix at a time, and on a CPU without bfloat16 units it takes longer than the model does.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)  # matrices of one shape are stacked, and treated in one call
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
            if not matrices:
                continue
            updates = []
            for matrix in matrices:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                updates.append(matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95))  # Nesterov's look-ahead
            # This gives the entries the size of AdamW's, so that the two can share one rate.
            size = 0.2 * max(matrices[0].flatten(1).shape) ** 0.5
            for matrix, update in zip(matrices, orthogonalise(torch.stack(updates).flatten(2)), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                    update.view_as(matrix), alpha=group["lr"] * size
                )


def orthogonalise(x: Tensor) -> Tensor:  # (count, rows, columns): U S V^T -> about U V^T
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT  # x x^T should be the smaller square
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)  # no singular value is above 1 now
    for _ in range(5):  # Newton-Schulz: s <- 3.4445 s - 4.775 s^3 + 2.0315 s^5 drives each of them towards 1
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Descent:
    """One update of a model's trainable weights: clip the gradient, set the rate, step, and clear the gradient."""

    def __init__(self, model: nn.Module, muon: bool, weight_decay: float) -> None:
        self.weights: dict[str, Tensor] = {name: each for name, each in model.named_parameters() if each.requires_grad}
        # Muon suits wide matrices. Tables, biases, norms and the thin layers at either end stay with AdamW.
        linear = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        hidden = [weight for weight in linear if muon and weight.requires_grad and min(weight.flatten(1).shape) >= 32]
        others = [weight for weight in self.weights.values() if not any(weight is matrix for matrix in hidden)]
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)
        ]
        if hidden:
            self.optimisers.append(Muon(hidden, lr=0, weight_decay=weight_decay))

    def step(self, rate: float) -> float:
        """Returns the gradient's norm, from before the clipping."""
        norm = nn.utils.clip_grad_norm_(self.weights.values(), 1.0, foreach=True)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        return norm.item()

    def state(self) -> dict[str, Tensor]:
        """What the optimisers remember, under names such as "optimiser0/exp_avg/projector.weight"."""
        return {
            f"optimiser{index}/{kind}/{name}": tensor
            for index, optimiser in enumerate(self.optimisers)
            for name, weight in self.weights.items()
            for kind, tensor in optimiser.state.get(weight, {}).items()
        }

    def restore(self, saved: dict[str, Tensor], placed_like: Callable[[Tensor, Tensor], Tensor]) -> None:
        for key, tensor in saved.items():
            if key.startswith("optimiser"):
                index, kind, name = key.removeprefix("optimiser").split("/")
                weight = self.weights[name]
                placed = tensor.to(weight.device, copy=True) if kind == "step" else placed_like(tensor, weight)
                self.optimisers[int(index)].state[weight][kind] = placed
