"""Rewrites of a large model that is only going to act. Each leaves its function as it is, and none is needed to
understand it. Afterwards the model can no longer be trained or saved.
"""

import ctypes
import platform
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from action_expert import ActionExpert, AdaRMSNorm
from stvla import STVLA, Inputs, Prompt, State

TEXT_BLOCK = 16  # tokens


@torch.no_grad()
def tabulate_time(expert: ActionExpert) -> None:
    """The sampler visits the same 10 times in every decision, so each norm needs only 10 rows of values.

    The condition becomes a one-hot vector of the step, and each norm's matrix becomes its table. That leaves 28% of
    the expert's weights unread, and reading its weights is most of what the expert's time goes on.
    """
    steps = expert.config.steps
    conditions = expert.float().condition(torch.tensor([1 - i / steps for i in range(steps)]))
    for norm in expert.modules():
        if isinstance(norm, AdaRMSNorm):
            table = nn.Parameter(norm.dense(conditions).T.contiguous(), requires_grad=False)
            norm.dense = nn.Linear(steps, len(table), bias=False, device="meta")
            norm.dense.weight = table
    expert.condition = lambda time: F.one_hot(((1 - time) * steps).round().long(), steps).float()  # type: ignore[method-assign]


def packed_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


def pack_weights(model: nn.Module) -> None:
    """oneDNN multiplies bfloat16 matrices in a blocked layout. Convert each weight once, and not at every use."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight)
            bias = None if layer.bias is None else layer.bias.to(packed.dtype)
            layer.forward = partial(packed_linear, packed, bias)  # type: ignore[method-assign]
            layer.weight.data = layer.weight.new_empty(0)  # or there would be two copies


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which has to clear every page again for the next one."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)


def compile_decision(model: STVLA, device: torch.device) -> None:
    """A decision is some ten thousand small calls. On a GPU, replay them as one CUDA graph."""
    compiled = torch.compile(model.act, fullgraph=True, mode="reduce-overhead" if device.type == "cuda" else None)

    def act(inputs: Inputs, state: State, noise: Tensor) -> tuple[Tensor, State]:
        # The prompt's length changes with the state's digits. The compiled code takes any length, but each has a
        # CUDA graph of its own, so we round it up. Padding is masked, and changes nothing.
        tokens, valid, robot = inputs.prompt
        tokens, valid = (F.pad(part, (0, -part.shape[1] % TEXT_BLOCK)) for part in (tokens, valid))
        for part in (tokens, valid):
            torch._dynamo.maybe_mark_dynamic(part, 1)
        torch.compiler.cudagraph_mark_step_begin()  # the last outputs may be overwritten: `Policy` keeps copies
        return compiled(inputs._replace(prompt=Prompt(tokens, valid, robot)), state, noise)

    model.act = act  # type: ignore[method-assign]
