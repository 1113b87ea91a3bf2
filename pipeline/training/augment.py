"""openpi's augmentation, on the training device. Each clip draws it once, so that its history stays one scene.

The head camera is cropped to 95% and turned by up to 5 degrees. All cameras change in brightness, contrast and
saturation. Ours: never in hue, since a colour can be the cue; and VGGT's frames are left as a real camera gave them.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stvla import Batch

CROP, TURN = 0.95, math.radians(5)
BRIGHTNESS, CONTRAST, SATURATION = 0.3, 0.4, 0.5  # each factor lies within 1 +- this


def reframe(pictures: Tensor, draws: Tensor) -> Tensor:  # (E, 3, S, S), and (E, 3) in [-1, 1]
    x, y, angle = ((1 - CROP) * draws[:, 0], (1 - CROP) * draws[:, 1], TURN * draws[:, 2])
    cos, sin = CROP * angle.cos(), CROP * angle.sin()
    where = torch.stack([cos, -sin, x, sin, cos, y], dim=1).view(-1, 2, 3)  # from each new pixel to its old place
    return F.grid_sample(pictures, F.affine_grid(where, list(pictures.shape), False), align_corners=False)


def recolour(pictures: Tensor, draws: Tensor) -> Tensor:  # (E, V, 3, S, S), and (E, V, 3) in [-1, 1]
    brightness, contrast, saturation = draws[..., None, None].split(1, dim=2)
    pictures = pictures * (1 + BRIGHTNESS * brightness)
    pictures = pictures.lerp(pictures.mean(dim=(2, 3, 4), keepdim=True), -CONTRAST * contrast)
    return pictures.lerp(pictures.mean(dim=2, keepdim=True), -SATURATION * saturation)


def augment(batch: Batch, generators: Sequence[torch.Generator]) -> Batch:
    entries, cameras = batch.images.shape[:2]
    draws = torch.stack([2 * torch.rand(cameras + 1, 3, generator=generator) - 1 for generator in generators])
    draws = draws.to(batch.images.device)[batch.clips[:entries]]
    pictures = batch.images.float()
    pictures[:, 0] = reframe(pictures[:, 0], draws[:, 0])
    return batch._replace(images=recolour(pictures, draws[:, 1:]).round().clamp(0, 255).byte())
