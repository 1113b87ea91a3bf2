"""Load pi0.5 and VGGT-Omega from files in their released layouts.

Loading is strict. Every tensor of a file is either used or skipped for a stated reason, and every weight of ours is
filled, or nothing is loaded at all. A lenient loader gives a model that trains well and acts badly.
"""

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn

from backbones.vggt import VGGT
from pipeline.errors import UserError
from pipeline.files import atomic
from stvla import STVLA

Tensors = Mapping[str, Tensor]

# (pattern in the released name, ours), applied in order. No tensor needs transposing.
SIGLIP_NAMES = [(r"vision_model\.", ""), (r"\b(embeddings|encoder)\.", "")]
PI05_NAMES = [
    (r"_orig_mod\.", ""),  # left by torch.compile
    (r"^model\.", ""),  # added by LeRobot's policy class
    (r"^paligemma_with_expert\.", ""),
    *SIGLIP_NAMES,
    (r"^paligemma\.model\.vision_tower\.", "siglip."),
    (r"^paligemma\.model\.multi_modal_projector\.linear\.", "projector."),
    (r"^paligemma\.model\.language_model\.", "gemma."),
    (r"^gemma_expert\.model\.", "expert."),
    (r"^(action_in_proj|action_out_proj|time_mlp_in|time_mlp_out)\.", r"expert.\1."),
    (r"^((?:gemma|expert)\.layers\.\d+)\.(?:self_attn|mlp)\.", r"\1."),
]
VGGT_NAMES = [
    (r"^aggregator\.", ""),
    (r"^patch_embed\.(patch_embed\.)?", "encoder."),
    (r"\.attn\.", "."),
    (r"\.gamma$", ""),
]


def rename(tensors: Tensors, rules: list[tuple[str, str]]) -> dict[str, Tensor]:
    renamed = {}
    for released, tensor in tensors.items():
        name = released
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            raise UserError(f"the weights hold {released} twice, under different prefixes. Use an unmodified file.")
        renamed[name] = tensor
    return renamed


def assign(module: nn.Module, tensors: Tensors, what: str) -> None:
    """Make `tensors` the module's weights, if they are just that: no more, no fewer, and of the same shapes.

    Float32 tensors are not copied. So a module that has only shapes, filled from a mapped file, takes no memory yet.
    """
    ours = module.state_dict()
    problems = [f"{name} is missing" for name in ours if name not in tensors]
    for name, tensor in tensors.items():
        if name not in ours:
            problems.append(f"{name} is not expected")
        elif tensor.shape != ours[name].shape:
            problems.append(f"{name} has shape {list(tensor.shape)}, not {list(ours[name].shape)}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"these are not the weights of {what}: {'; '.join(problems[:3])}{more}. Check the path.")
    module.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)


def load_pi05(model: STVLA, released: Tensors) -> None:
    """Fill the parts that are pi0.5. STVLA's own parts keep their initial values."""
    tensors = rename(released, PI05_NAMES)
    tensors.pop("gemma_expert.lm_head.weight", None)  # the expert never writes text
    # Gemma ties its output layer to its embedding table, and the base files store only the former. Where a file
    # has both, they were trained untied, and only the table was used.
    if "paligemma.lm_head.weight" in tensors:
        tensors.setdefault("gemma.embed_tokens.weight", tensors.pop("paligemma.lm_head.weight"))
    pi05 = nn.ModuleDict({name: model.get_submodule(name) for name in ("siglip", "projector", "gemma", "expert")})
    assign(pi05, tensors, "pi0.5")


def load_vggt(vggt: VGGT, released: Tensors) -> None:
    heads = ("camera_head.", "dense_head.", "text_alignment_head.")  # STVLA reads the features, not their decodings
    tensors = rename({name: tensor for name, tensor in released.items() if not name.startswith(heads)}, VGGT_NAMES)
    tensors.pop("encoder.mask_token", None)  # for masked pretraining only
    # Each QKV bias comes with a mask that multiplies it. Released masks differ from what the reference code sets
    # up, so they must come from the file. We fold them in; a bias without its mask counts as missing.
    for name in [name for name in tensors if name.endswith(".qkv.bias")]:
        bias = tensors.pop(name)
        if name + "_mask" in tensors:
            tensors[name] = bias * tensors.pop(name + "_mask")
    assign(vggt, tensors, "VGGT-Omega")


def read_tensors(path: Path) -> Tensors:
    """Map a .safetensors or .pt file into memory. Nothing but tensors is ever unpickled."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError):
        raise UserError(f"{path} is damaged, or is not a plain file of weights. Download or copy it again.") from None


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    try:
        with atomic(path) as temporary:
            temporary.touch()
            mode = temporary.stat().st_mode  # safetensors would let only the owner read
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary, metadata)
            temporary.chmod(mode)
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name with no contents
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} could not be written ({error}). Any earlier one is whole. Free some space.") from None


def read_tokenizer(path: Path) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError:
        raise UserError(f"{path} is not a SentencePiece model. Download or copy it again.") from None
