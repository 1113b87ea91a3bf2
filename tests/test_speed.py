"""The speed tool runs and counts what it should. Its timings belong to no test."""

import json

import pytest
import small_paper
from helpers import ROOT, tool


def test_our_side_of_the_speed_tool_at_a_small_size(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    speed = tool("speed")
    monkeypatch.setattr(speed.ours, "PAPER", small_paper.SMALL)
    monkeypatch.setattr(speed.ours, "PI05", speed.replace(small_paper.SMALL, spatial=None, memory=None))
    monkeypatch.setattr(speed.ours, "SHARE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(speed.ours, "matmul_rate", lambda: 1e9)
    monkeypatch.setattr(speed, "alone", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(speed, "peer", lambda *_: {"seconds": 3, "peak_gib": 1, "details": {}})
    names = ["pi05_decision", "decision", "train_step"]
    speed.main(
        ["--only", *names, "--peer-python", "any", "--compile", "neither", "--out", str(tmp_path / "speed.json")]
    )
    record = json.loads((tmp_path / "speed.json").read_text())
    for name, theirs in zip(names, [3, 6, 3], strict=True):  # a whole decision is two of the peer's measurements
        assert record["ratios"][name] == pytest.approx(theirs / record["ours"][name]["seconds"])
    stages = record["ours"]["decision"]["stages"]
    assert len(stages) == 7 and all(stage["flops"] > 0 for stage in stages.values())
    costs = list(record["clip_costs"].values())
    assert costs == sorted(costs, reverse=True) and costs[-1] > 1
