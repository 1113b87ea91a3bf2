"""Several processes under torchrun, each with its own device and its own share of every batch.

A full fine-tune is *sharded* (FSDP2): a process keeps 1/n of each weight, its gradient and its optimiser state, and
a layer's weights are put together only while it runs. `tiny` and LoRA train so few weights that each process keeps
them all, and the gradients are simply added up.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline import fast
from pipeline.device import best_device, cast_frozen, compute_dtype, is_large
from stvla import STVLA


class World(NamedTuple):
    device: torch.device
    rank: int = 0  # process 0 does all the printing and writing
    size: int = 1

    def add(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over all processes."""
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.tolist()

    def agree(self, value: Any) -> Any:
        """Process 0's value, in all of them."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=self.device)
        return box[0]

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Process 0 goes first, so that the others find what it has downloaded or made."""
        if self.rank > 0:
            self.add([0])
        yield
        if self.rank == 0:
            self.add([0])

    def add_gradients(self, weights: Sequence[Tensor]) -> None:
        if self.size > 1 and not is_sharded(weights[0]):
            for work in [dist.all_reduce(each.grad, async_op=True) for each in weights if each.grad is not None]:
                work.wait()


@contextmanager
def joined() -> Iterator[World]:
    device, size = best_device(), int(os.environ.get("WORLD_SIZE", 1))
    with ExitStack() as stack:
        if size > 1:
            if device.type == "cuda":
                device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
                torch.cuda.set_device(device)
            # The others may have to wait for hours while process 0 downloads.
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
            if dist.get_rank() > 0:
                stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        yield World(device, dist.get_rank() if size > 1 else 0, size)
        if size > 1:
            dist.destroy_process_group()


def layers(model: STVLA) -> list[nn.Module]:
    """The trained transformer layers. Not Gemma's last: only its keys and values are computed, by a method."""
    return [*model.siglip.layers, *model.gemma.layers[:-1], *model.expert.layers]


def recompute_activations(model: STVLA) -> None:
    """Keep only each layer's input, and run it again in the backward pass: a third more work, in far less memory."""
    for layer in layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def tune(model: STVLA, device: torch.device, recompute: bool, compile: bool) -> None:
    """Fit a large model's training to its device. None of this changes what it computes."""
    if device.type == "cuda":
        cast_frozen(model, compute_dtype(device, model.config))  # on a CPU they take less by staying in their files
    elif is_large(model.config) and not recompute:  # there is memory to spare
        fast.keep_freed_memory()
    if compile:
        fast.compile_layers(model)
    if recompute:
        recompute_activations(model)


def distribute(model: STVLA, world: World, shard: bool) -> None:
    """Move the model from the CPU to this process's device."""
    if world.size == 1 or not shard:
        model.to(world.device)
        for weight in model.parameters() if world.size > 1 else []:  # a stand-in trained on GPUs differs in rounding
            dist.broadcast(weight.data, 0)
        return
    from torch.distributed.fsdp import FSDPModule, fully_shard  # slow to import

    mesh = dist.device_mesh.init_device_mesh(world.device.type, (world.size,))
    frozen = set(model.vggt.to(world.device).parameters()) if model.config.spatial else set()  # whole, everywhere
    for module in [*layers(model), model]:
        fully_shard(module, mesh=mesh, ignored_params=frozen, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1)  # add, and do not average: each loss is weighted by its share already
        module.set_force_sum_reduction_for_comms(True)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gather(tensors: dict[str, Tensor], world: World) -> dict[str, Tensor]:
    """Whole tensors on process 0's CPU, and nothing elsewhere. All processes must call this."""
    whole = {}
    for name, tensor in tensors.items():
        tensor = tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        if world.rank == 0:
            whole[name] = tensor.detach().cpu()
    return whole


def placed_like(whole: Tensor, like: Any) -> Tensor:
    """A copy on the device of `like` and, if that is sharded, only this process's part."""
    if not is_sharded(like):
        return whole.to(like.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()
