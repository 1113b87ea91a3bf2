"""Speed for a large model, applied from outside. Each of these leaves the model's function as it is, and none is
needed to understand it. Only `keep_freed_memory` and `compile_layers` leave it fit to be trained or saved.
"""

import ctypes
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from action_expert import ActionExpert, AdaRMSNorm
from backbones.paligemma import GemmaLayer, SigLIPLayer
from backbones.vggt import Block
from pipeline.device import map_tensors
from pipeline.prompt import MAX_TOKENS
from stvla import STVLA, Inputs, Prompt, State

LAYERS = (SigLIPLayer, GemmaLayer, Block)


@torch.no_grad()
def tabulate_time(expert: ActionExpert, dtype: torch.dtype) -> None:
    """The sampler visits the same 10 times in every decision, so each norm needs only 10 rows of values.

    The condition becomes the step's number, and each norm's matrix becomes a table. That leaves 28% of the expert's
    weights unread, and reading its weights is most of what the expert's time goes on.
    """
    steps = expert.config.steps
    conditions = expert.float().condition(torch.tensor([1 - i / steps for i in range(steps)]))
    for norm in expert.modules():
        if isinstance(norm, AdaRMSNorm):
            norm.dense = nn.Embedding.from_pretrained(norm.dense(conditions).to(dtype))  # type: ignore[assignment]
    expert.condition = lambda time: ((1 - time) * steps).round().long()  # type: ignore[method-assign]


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


def compile_layers(model: STVLA, dynamic: bool | None = None) -> None:
    """Fuse the small operations between a layer's matrix products. Layers of one shape share their compiled code.

    So this compiles eight layers, where compiling a whole decision would unroll 300.
    """
    # In torch 2.11, this analysis crashes on a backward pass whose shapes vary.
    options: dict[str, Any] = {"triton.coalesce_tiling_analysis": dynamic is False}
    for layer in model.modules():
        if isinstance(layer, LAYERS):
            patient = torch._dynamo.config.patch(recompile_limit=256)  # or torch gives up at a class's eighth shape
            compiled = torch.compile(layer.forward, dynamic=dynamic, options=options)
            layer.forward = patient(compiled)  # type: ignore[method-assign]


def cuda_graph(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """Record the kernels that `function` launches. A replay launches them all at once, with no Python in between.

    The kernels have their addresses built in. So arguments are copied there, and each result overwrites the last.
    """
    fixed = [map_tensors(Tensor.clone, argument) for argument in example]
    function(*fixed)  # compiling and the libraries' own set-up cannot be recorded
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*fixed)

    def replay(*arguments: Any) -> Any:
        for place, argument in zip(fixed, arguments, strict=True):
            map_tensors(Tensor.copy_, place, argument)
        graph.replay()
        return result

    return replay


def compile_decision(model: STVLA) -> None:
    """Compiled layers and, on a GPU, one CUDA graph for the thousands of kernels of a decision."""
    compile_layers(model, dynamic=False)
    for layer in (part for each in model.modules() if isinstance(each, LAYERS) for part in each.modules()):
        if isinstance(layer, nn.Linear) and layer.bias is not None:  # or casting it would be a kernel of its own
            layer.bias.data = layer.bias.to(layer.weight.dtype)
    plain = model.act
    by_batch: dict[int, Callable[..., Any]] = {}

    def act(inputs: Inputs, state: State, noise: Tensor) -> tuple[Tensor, State]:
        # The prompt's length changes with the state's digits, and a robot cannot wait for a compiler in mid-episode.
        # So here we pad it in full, as pi0.5 does. Padding is masked, and changes nothing.
        tokens, valid, robot = inputs.prompt
        tokens, valid = (F.pad(part, (0, MAX_TOKENS - part.shape[1])) for part in (tokens, valid))
        arguments = inputs._replace(prompt=Prompt(tokens, valid, robot)), state, noise
        if len(noise) not in by_batch:
            by_batch[len(noise)] = cuda_graph(plain, *arguments) if noise.is_cuda else plain
        return by_batch[len(noise)](*arguments)

    model.act = act  # type: ignore[method-assign]
