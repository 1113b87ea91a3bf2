"""Load pi0.5 and VGGT-Omega from files in their released layouts.

Loading is strict. Every tensor of a file is either used or skipped for a stated reason, and every weight of ours is
filled, or nothing is loaded at all. A lenient loader gives a model that trains well and acts badly.
"""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn

from backbones.vggt import VGGT
from pipeline.errors import UserError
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


def check_fit(module: nn.Module, tensors: Tensors, what: str) -> None:
    """Insist that `tensors` are the module's weights: no more, no fewer, and of the same shapes."""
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


def load_pi05(model: STVLA, released: Tensors) -> None:
    """Fill the parts that are pi0.5. STVLA's own parts keep their initial values."""
    tensors = rename(released, PI05_NAMES)
    tensors.pop("gemma_expert.lm_head.weight", None)  # the expert never writes text
    # Gemma ties its output layer to its embedding table, and the base files store only the former. Where a file
    # has both, they were trained untied, and only the table was used.
    if "paligemma.lm_head.weight" in tensors:
        tensors.setdefault("gemma.embed_tokens.weight", tensors.pop("paligemma.lm_head.weight"))
    pi05 = nn.ModuleDict({name: model.get_submodule(name) for name in ("siglip", "projector", "gemma", "expert")})
    check_fit(pi05, tensors, "pi0.5")
    pi05.load_state_dict(tensors)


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
    check_fit(vggt, tensors, "VGGT-Omega")
    vggt.load_state_dict(tensors)


def read_tensors(path: Path) -> Tensors:
    """Map a .safetensors or .pt file into memory. Nothing but tensors is ever unpickled."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError):
        raise UserError(f"{path} is damaged, or is not a plain file of weights. Download or copy it again.") from None


def read_tokenizer(path: Path) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError:
        raise UserError(f"{path} is not a SentencePiece model. Download or copy it again.") from None


def locate(source: str, filename: str) -> Path:
    """The file that `source` stands for: itself, `filename` in that folder, or `filename` in that hub repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / filename
    if path.is_file():
        return path
    if path.parent.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):  # meant as a path, not as owner/name
        raise UserError(f"{path} does not exist. Check the path.")
    try:
        return Path(hf_hub_download(source, filename))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{source} is no local path, and the hub did not give its {filename} ({type(error).__name__}). Check the "
            f"name and the connection. If it is gated, ask for access at https://huggingface.co/{source} "
            "and run `hf auth login`."
        ) from None
