"""The `paper` preset at the size of the bundled reference weights. As a script, it is train.py with that preset."""

import json
import sys
from dataclasses import replace

import torch
from helpers import BUNDLED, write_tokenizer
from test_parity import pi05_config

import stvla
import train
from backbones.vggt import VGGT
from pipeline.training import footprint

TINY = stvla.PRESETS["tiny"]
PI05 = BUNDLED / "pi05_tiny.safetensors"
SMALL = replace(
    pi05_config(json.loads((BUNDLED / "pi05_tiny.json").read_text())),
    vggt=replace(TINY.vggt, image_size=(32, 32)),
    spatial=TINY.spatial,
    memory=TINY.memory,
)


def write_weights(folder):
    """Returns the options that name the three pretrained files."""
    tensors = VGGT(SMALL.vggt).state_dict()
    masks = {f"{name}_mask": torch.ones_like(tensors[name]) for name in tensors if name.endswith("qkv.bias")}
    torch.save(tensors | masks, folder / "vggt.pt")
    files = {"--pi05": PI05, "--vggt": folder / "vggt.pt", "--tokenizer": write_tokenizer(folder / "tokenizer.model")}
    return ["--preset", "paper", *(str(word) for pair in files.items() for word in pair)]


if __name__ == "__main__":
    stvla.PRESETS["paper"] = SMALL
    if "--resume" in sys.argv:  # so that several processes are tested both keeping activations and recomputing them
        footprint.SAFE_SHARE = 0
    train.main()
