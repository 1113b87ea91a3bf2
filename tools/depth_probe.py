"""Is there geometry in the spatial tokens? Read depth out of them, on unseen scenes of the built-in world.

    python tools/depth_probe.py runs/tabletop-tiny-1

The reader is linear, so it can only find what is plainly there. As a control, the frozen encoder is swapped for a
random one. That needs a new compressor, so both encoders get one, trained alike on the two spatial losses alone.
"""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from backbones.vggt import VGGT
from envs import BENCHMARKS
from experts import EXPERTS
from pipeline.checkpoint import Checkpoint
from pipeline.errors import UserError, short_errors
from pipeline.jobs import Job
from pipeline.preprocess import Preprocessor
from pipeline.training.clips import window
from pipeline.training.optim import Descent
from pipeline.training.scratch import depth_targets
from spatial import SpatialCompressor

BENCH = BENCHMARKS["tabletop"]
STEPS = 1000  # for each new compressor


def scenes(preprocessor: Preprocessor, episodes: range, frames: int) -> tuple[Tensor, Tensor]:
    """New expert episodes: each decision's head frames (B, K, 3, S, S), and its log depth (B, cells)."""
    windows, depths = [], []
    for task in BENCH.select(["tabletop"]):
        env = BENCH.env(task)
        for episode in episodes:
            env.reset(seed=Job(task, episode).seed("depth probe"))
            views, depth = [], []
            for action in islice(EXPERTS["tabletop"].script(env), task.max_steps):
                if env.steps % BENCH.stride == 0:
                    views.append([env.observe()["images"]["head"]])
                    depth.append(env.depth)
                env.execute(action)
            if views:
                rows = torch.tensor([window(decision, frames) for decision in range(len(views))])
                windows.append(preprocessor.pictures(views)[1][rows])
                depths.append(depth_targets(np.array(depth), preprocessor.config.vggt).flatten(1))
    return torch.cat(windows), torch.cat(depths)


def probe(ckpt: Path, /) -> None:
    """Print how well depth is read from a checkpoint's spatial tokens, beside a random frozen encoder's."""
    torch.manual_seed(0)
    model, preprocessor, training = Checkpoint.load(ckpt)
    config, spatial = model.config, model.config.spatial
    if training["bench"] != "tabletop" or spatial is None:
        raise UserError(f"{ckpt} has no spatial tokens for the built-in world. Make some with python train.py.")
    (fit_windows, fit_depth), (test_windows, test_depth) = (
        scenes(preprocessor, episodes, spatial.frames) for episodes in (range(200), range(200, 250))
    )

    def features(vggt: VGGT) -> list[Tensor]:
        return [
            vggt(vggt.encoder(x.flatten(0, 1) / 255).unflatten(0, x.shape[:2])) for x in (fit_windows, test_windows)
        ]

    def new_compressor(fit: Tensor) -> SpatialCompressor:
        compressor = SpatialCompressor(spatial, config.vggt.grid, 2 * config.vggt.width, config.gemma.width)
        descent = Descent(compressor, muon=True, weight_decay=0)
        for step in range(STEPS):
            batch = fit[torch.randint(len(fit), (64,))]
            posterior = compressor(batch)
            recon = compressor.reconstruction_loss(posterior.sample(torch.randn_like(posterior.mean)), batch)
            (spatial.recon_weight * recon + spatial.kl_weight * posterior.kl()).backward()
            descent.step(3e-3 * (1 - step / STEPS))
        return compressor

    @torch.no_grad()
    def explained(compressor: SpatialCompressor, both: Sequence[Tensor]) -> float:
        # The tokens are a linear map of the posterior's means, so we read from those. Least squares, with a constant.
        fit, test = (F.pad(compressor(x).mean.flatten(1), (0, 1), value=1).double() for x in both)
        error = test @ torch.linalg.lstsq(fit, fit_depth.double(), driver="gelsd").solution - test_depth
        return 1 - (error.square().mean() / (test_depth - fit_depth.mean(dim=0)).square().mean()).item()

    trained, random = features(model.vggt), features(VGGT(config.vggt).requires_grad_(False))
    print(
        f"Share of log depth's variance around the average map that is explained, on {len(test_depth)} unseen frames:"
    )
    print(f"{explained(model.spatial, trained):6.1%}  the policy's spatial tokens")
    print(f"{explained(new_compressor(trained[0]), trained):6.1%}  its encoder, with a new compressor")
    print(f"{explained(new_compressor(random[0]), random):6.1%}  a random encoder, with a new compressor")


if __name__ == "__main__":
    with short_errors():
        tyro.cli(probe)
