"""`python train.py` with no arguments, cut short; the tools that build on it; and what a wheel holds."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, tool
from PIL import Image

import envs
import quickstart
import train
from experts import EXPERTS


def test_the_quickstart_says_where_its_table_plot_and_gif_are(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setitem(EXPERTS, "tabletop", replace(EXPERTS["tabletop"], episodes={"tabletop": 2}))
    monkeypatch.setitem(envs.BENCHMARKS, "tabletop", replace(quickstart.BENCH, quick_trials=2))
    monkeypatch.setattr(quickstart, "BENCH", envs.BENCHMARKS["tabletop"])
    train.main(["--steps", "3"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Preset tiny: the built-in world needs no more."
    table, plot, gif = (Path(line.split()[-1]) for line in lines[-3:])
    scores = json.loads(table.read_text())["tasks"]
    assert {name: score["episodes"] for name, score in scores.items()} == {"stack": 2, "shell": 2, "colour": 2}
    assert Image.open(plot).width > 600 and Image.open(gif).n_frames > 5
    control = json.loads(Path("runs/tabletop-tiny-1/eval-tabletop-seed7-blank-memory/results.json").read_text())
    assert control["blank_memory"]


def test_ablations_cover_the_papers_grids_and_pool_the_seeds(tmp_path):
    ablations = tool("ablations")
    studies, runs = ablations.plan(ablations.Options(out=tmp_path))
    assert len(runs) == 4 * 3 + 5 + 4
    assert studies["beta"]["0.5"] == studies["frames"]["4"] == studies["parts"]["full"][:1]
    assert runs[studies["beta"]["0"][0]].beta == 0 and runs[studies["frames"]["5"][0]].frames == 5

    for folder, options in runs.items():
        score = {"successes": 10 * options.seed if options.no_memory else 50, "episodes": 50}
        (folder / "eval-ablations").mkdir(parents=True)
        tasks = {task.name: score for task in envs.BENCHMARKS["tabletop"].env.tasks()}
        (folder / "eval-ablations/results.json").write_text(json.dumps({"tasks": tasks}))
    assert ablations.rate(studies["parts"]["pi0.5"], "occluder", "shell") == pytest.approx((20, 14.4, 27.1), abs=0.1)
    assert "| no memory | 3 | 20 (14-27) |" in ablations.table(studies)
    ablations.draw(studies, tmp_path / "figure.png")
    assert Image.open(tmp_path / "figure.png").width > 600


def test_the_package_holds_every_top_level_module():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert set(listed["py-modules"]) == {path.stem for path in ROOT.glob("*.py")}
    assert set(listed["packages"]) == {
        ".".join(path.parts[len(ROOT.parts) : -1])
        for path in ROOT.glob("[!.]*/**/__init__.py")
        if "build" not in path.parts
    }
