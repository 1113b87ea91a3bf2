"""Meshes that take the place of assets which cannot be had offline. Results say when one was used."""

import json
from pathlib import Path

import numpy as np


def write_mug(assets):
    """A hollow cup of the YCB mug's size, under the folder that MS_ASSET_DIR names."""
    import trimesh

    radius, height, wall = 0.046, 0.081, 0.004
    base = trimesh.creation.cylinder(radius, wall, sections=12).apply_translation([0, 0, (wall - height) / 2])
    stave = trimesh.creation.box([wall, 0.024, height]).apply_translation([radius - wall / 2, 0, 0])
    turns = [trimesh.transformations.rotation_matrix(k * np.pi / 6, [0, 0, 1]) for k in range(12)]
    cup = trimesh.util.concatenate([base, *(stave.copy().apply_transform(turn) for turn in turns)])

    folder = Path(assets) / "data/assets/mani_skill2_ycb"
    (folder / "models/025_mug").mkdir(parents=True, exist_ok=True)
    cup.export(folder / "models/025_mug/collision.ply")
    cup.export(folder / "models/025_mug/textured.obj")
    low, high = cup.bounds.tolist()
    listing = {"025_mug": {"bbox": {"min": low, "max": high}, "scales": [1.0], "density": 1000, "stand_in": True}}
    for name in ("info_raw.json", "info_pick_v0.json"):
        (folder / name).write_text(json.dumps(listing))


def write_bridge_meshes(assets):
    """Flat tables and a plain eggplant, for a copy of ManiSkill2_real2sim whose `data` folder lacks its large files."""
    import trimesh

    assets = Path(assets)
    # The stages have y up, and their origin lies at (2.0634, 2.8313) in the world. The table's top is 0.87 m high.
    slab = trimesh.creation.box([1.2, 0.1, 1.2]).apply_translation([-0.55 - 2.0634, 0.82, 2.8313])
    for version in ("v1", "v2"):
        slab.export(assets / f"hab2_bench_assets/stages/bridge_table_1_{version}.glb")
    eggplant = assets / "custom/models/eggplant"
    trimesh.load(eggplant / "collision.obj", force="mesh").export(eggplant / "textured.glb")
    (assets / "STAND_IN").touch()
