"""What takes the place of pretrained weights when `tiny` starts from scratch, so that it needs no download."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from action_expert import AdaRMSNorm
from backbones.vggt import VGGT, VGGTConfig
from memory import RetrievalLayer
from pipeline.preprocess import centre_crop
from pipeline.training.clips import Clips, window
from pipeline.training.optim import Descent
from pipeline.training.recipes import RECIPES
from spatial import normalise
from stvla import STVLA

DETAIL = 4  # each patch predicts DETAIL x DETAIL depths
BATCH = 32  # windows per step
SCENES = 100  # episodes of each task of the built-in world, for data that have no depth
MAX_EPISODES = 500  # bounds the memory; more would not be seen in so few steps


def smooth_filters(patches: nn.Conv2d, pictures: Tensor) -> None:  # pictures: (B, 3, S, S), in [-1, 1]
    """Make the patch embedding see blobs of unusual colour, for small things on a textured table.

    Random filters see the wood's grain best. The grain tells training episodes apart, so the model learns each by
    heart, and never finds the cubes. These filters are too smooth to see grain. They also whiten the colours: the
    directions in which pixels seldom vary are amplified the most. They stay frozen, or they would learn the grain.
    """
    variances, directions = torch.linalg.eigh(pictures.transpose(0, 1).flatten(1).cov())
    whiten = directions * (variances + 1e-4) ** -0.5 @ directions.T  # (3, 3)
    corners = torch.randn(patches.out_channels, 3, 2, 2)
    blobs = F.interpolate(corners, patches.kernel_size, mode="bilinear", align_corners=True)
    patches.weight.copy_(torch.einsum("ochw,cd->odhw", blobs, whiten))
    patches.weight /= patches(pictures).std(dim=0).mean().clamp_min(1e-3)


@torch.no_grad()
def initialise(model: STVLA, clips: Clips, rng: np.random.Generator, colour_cues: bool = False) -> None:
    """Starting values that let what varies in a picture reach the actions from the first step on.

    With torch's defaults, a small object is a faint ripple on a constant background, and it has to pass through gates
    that start nearly shut. The loss then rests for hundreds of steps before the model begins to look.
    """
    sample = torch.cat([clips.batch([clip]).images.flatten(0, 1) for clip in clips.draw(rng, 64)])
    average = (sample.float().mean(dim=0, keepdim=True) / 127.5 - 1).to(model.projector.weight.device)
    # Amplify the patches, and let the position table cancel the average picture. A token then starts out as its
    # position plus how the patch differs from the usual.
    patches, positions = model.siglip.patch_embedding, model.siglip.position_embedding.weight
    patches.weight *= 4
    if colour_cues:
        smooth_filters(patches, sample / 127.5 - 1)
    positions.normal_(std=0.5).sub_(patches(average)[0].flatten(1).T)

    for module in model.modules():
        if isinstance(module, AdaRMSNorm):
            module.dense.bias.chunk(3)[2].fill_(1)  # open the expert's gates
        if isinstance(module, RetrievalLayer):  # and the memory, which has no pretrained function to protect here
            module.o_proj.weight.normal_(std=module.o_proj.in_features**-0.5)
            if colour_cues:  # such tokens are mostly a colour. Let each begin by retrieving those that look like it.
                for projection in (module.q_proj, module.k_proj):
                    nn.init.eye_(projection.weight).mul_(1.2)


def depth_targets(depth: np.ndarray, config: VGGTConfig) -> Tensor:  # metres (B, height, width) -> a coarser grid
    depth = centre_crop(depth, config.image_size)  # what VGGT's picture shows
    # Log depth, so that an error counts as a share of the distance and the far wall does not dominate.
    rows, columns = config.grid
    return F.adaptive_avg_pool2d(torch.from_numpy(depth).float().log(), (DETAIL * rows, DETAIL * columns))


def train_stand_in(vggt: VGGT, clips: Clips, frames: int, steps: int, rng: np.random.Generator) -> dict[str, float]:
    """Make a small VGGT stand in for the pretrained one: train it briefly to predict depth, and freeze it.

    It sees the same windows of head frames that the policy will show it, and so knows the geometry of these scenes
    only. Depth is its training target and nothing more: the policy never receives it.
    Returns the final mean error in log depth, beside that of always answering with the average depth map.
    """
    device = vggt.camera_token.device
    pictures, depths, windows, offset = [], [], [], 0
    for index in rng.permutation(len(clips.episodes))[:MAX_EPISODES]:
        episode = clips.episodes[index]
        assert episode.depth
        decisions = range(len(episode.states))  # only scripted demonstrations have depth, and a frame per decision
        pictures.append(clips.pictures(episode, decisions)[1])
        depths.append(depth_targets(episode.depth(decisions), vggt.config))
        windows.append(offset + torch.tensor([window(decision, frames) for decision in decisions]))
        offset += len(decisions)
    head, depth, window_of = (torch.cat(parts).to(device) for parts in (pictures, depths, windows))

    decoder = nn.Linear(2 * vggt.config.width, DETAIL**2, device=device)

    def error(rows: Tensor) -> Tensor:
        encoded = vggt.encoder(head[window_of[rows].flatten()] / 255).unflatten(0, (len(rows), frames))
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
