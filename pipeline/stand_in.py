"""A stand-in for the pretrained VGGT-Omega, so that `tiny` needs no download.

It is the same class, small. We train it briefly to predict the simulator's depth from the same windows of head
frames that the policy will show it, throw the depth head away, and freeze it. It knows the geometry of these scenes
only. Depth is its training target and nothing more: the policy never receives it.
"""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from backbones.vggt import VGGT
from pipeline.clips import Clips
from pipeline.optim import Descent
from pipeline.recipes import RECIPES
from spatial import normalise

DETAIL = 4  # each patch predicts DETAIL x DETAIL depths
BATCH = 32  # windows per step
MAX_EPISODES = 500  # bounds the memory; more would not be seen in so few steps


def train_stand_in(vggt: VGGT, clips: Clips, frames: int, steps: int, rng: np.random.Generator) -> dict[str, float]:
    """Returns the final mean error in log depth, beside that of always answering with the average depth map."""
    device = vggt.camera_token.device
    size = vggt.config.grid[0] * DETAIL, vggt.config.grid[1] * DETAIL
    pictures, depths, windows, offset = [], [], [], 0
    for index in rng.permutation(len(clips.episodes))[:MAX_EPISODES]:
        episode = clips.episodes[index]
        pictures.append(clips.pictures(episode)[1])
        # Log depth, so that an error counts as a share of the distance and the far wall does not dominate.
        depths.append(F.adaptive_avg_pool2d(torch.from_numpy(episode.depth()).float().log(), size))
        windows.append(offset + (torch.arange(len(episode))[:, None] - torch.arange(frames)).clamp_min(0))
        offset += len(episode)
    head, depth, window = (torch.cat(parts).to(device) for parts in (pictures, depths, windows))

    decoder = nn.Linear(2 * vggt.config.width, DETAIL**2, device=device)

    def error(rows: Tensor) -> Tensor:
        encoded = vggt.encoder(head[window[rows].flatten()] / 255).unflatten(0, (len(rows), frames))
        patches = decoder(normalise(vggt(encoded)))  # (B, rows, columns, DETAIL^2)
        return F.l1_loss(F.pixel_shuffle(patches.movedim(-1, 1), DETAIL)[:, 0], depth[rows])

    recipe = dataclasses.replace(RECIPES["tiny"], steps=steps)
    descent = Descent(nn.ModuleList([vggt.requires_grad_(True), decoder]), muon=True, weight_decay=0)
    for step in trange(1, steps + 1, desc="geometry stand-in"):
        error(torch.from_numpy(rng.integers(len(head), size=BATCH))).backward()
        descent.step(recipe.rate(step))
    vggt.requires_grad_(False)

    with torch.no_grad():
        rows = torch.from_numpy(rng.permutation(len(head))[:512])
        return {
            "depth_error": error(rows).item(),
            "average_map_error": (depth[rows] - depth.mean(0)).abs().mean().item(),
        }
