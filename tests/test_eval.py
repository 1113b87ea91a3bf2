"""eval.py on a toy simulator: what it records, what outcomes depend on, and how it stops and continues."""

import json
from dataclasses import replace

import av
import pytest
import torch
from helpers import TOY, Toy, observations, random_checkpoint, random_episode

import envs
import eval as evaluation
from pipeline.explain import Explaining
from pipeline.jobs import Job
from pipeline.policy import Policy
from pipeline.results import wilson_interval
from stvla import STVLA


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(envs.BENCHMARKS, "toy", TOY)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # eval.py's choice should not outlast this test
    random_checkpoint().save(tmp_path / "run")
    return lambda *arguments: evaluation.main(["--ckpt", str(tmp_path / "run"), *map(str, arguments)])


def logged(folder):
    lines = [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()[1:]]
    return sorted((line["task"], line["episode"], line["success"], line["steps"]) for line in lines)


def by_hand(checkpoint, episodes, seed=7):
    """The same episodes, one at a time in this process, each with a policy of its own."""
    outcomes = []
    for job in [Job(task, episode) for task in Toy.tasks() for episode in range(episodes)]:
        policy, env, over = Policy.load(checkpoint), Toy(job.task), False
        policy.reset(seed=job.seed("noise", seed))
        observation, _ = env.reset(seed=job.seed("evaluation", seed), options={"episode": job.episode})
        while not over:
            observation, _, success, out_of_time, _ = env.step(policy.act(observation)[:5])
            over = success or out_of_time
        outcomes.append((job.task.name, job.episode, success, env.steps))
    return sorted(outcomes)


def test_a_default_evaluation(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(envs.BENCHMARKS, "toy", replace(TOY, envs_per_worker=2))
    run("--workers", 2)
    folder = tmp_path / "run" / "eval-toy-seed7"
    assert logged(folder) == by_hand(tmp_path / "run", 6)
    assert {steps for task, _, _, steps in logged(folder) if task == "far"} == {23}  # the limit holds within a chunk
    assert len({steps for task, _, _, steps in logged(folder) if task == "near"}) > 2

    results = json.loads((folder / "results.json").read_text())
    counts = {name: (task["successes"], task["episodes"]) for name, task in results["tasks"].items()}
    assert results["bench"] == "toy" and counts == {"near": (6, 6), "far": (0, 6)}
    assert results["versions"]["toy"] == "1" and results["protocol"] == {"rules": "toy", "stride": 5, "horizon": 10}
    output = capsys.readouterr().out
    assert "6/6  100.0%    61% to 100%" in output and "50.0%" in output and "mean of easy, hard" in output
    assert len(list(folder.glob("success-near-*.mp4"))) == 1
    (failure,) = folder.glob("failure-far-*.mp4")
    with av.open(str(failure)) as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(16, 32)] * 6


def test_controls_and_seed_are_what_they_say(run, tmp_path, monkeypatch):
    run("--workers", 1, "--seed", 1)
    assert (
        logged(tmp_path / "run" / "eval-toy-seed1")
        == by_hand(tmp_path / "run", 6, seed=1)
        != by_hand(tmp_path / "run", 6)
    )

    given, act = [], STVLA.act
    monkeypatch.setattr(STVLA, "act", lambda *arguments: given.append(arguments[1:3]) or act(*arguments))
    run("--tasks", "far", "--episodes", 1, "--blank-images", "--blank-memory")
    assert [state.clock.item() for _, state in given] == [0, 1, 2, 3, 4]
    assert not any(inputs.images.any() or inputs.head.any() or state.bank.valid.any() for inputs, state in given)


def test_explaining_changes_no_outcome_and_films_episodes_that_were_scored_before(run, tmp_path):
    run("--episodes", 1, "--workers", 1)
    run("--episodes", 2, "--workers", 1, "--explain")
    folder = tmp_path / "run" / "eval-toy-seed7"
    assert logged(folder) == by_hand(tmp_path / "run", 2)
    names = ["far-0-failure", "far-1-failure", "near-0-success", "near-1-success"]
    assert sorted(path.stem for path in folder.glob("explain/*")) == names
    with av.open(str(folder / "explain/far-0-failure.mp4")) as video:
        assert len(list(video.decode(video=0))) == 5 + 2  # its decisions, and a second of the outcome


def test_explained_shares_are_the_softmax_summed_over_each_entrys_tokens(tmp_path):
    policy, seen = Explaining(random_checkpoint()), observations(random_episode(tmp_path / "a.npz", 20))
    given = []
    for layer in policy.model.memory.layers:
        layer.register_forward_pre_hook(lambda layer, inputs: given.append((layer, *inputs)))
    for observation in seen:
        policy.act(observation)
    want = 0
    for layer, x, keys, _, bias in given[-2:]:
        q, k = (part.unflatten(2, (2, 32)) for part in (layer.q_proj(layer.query_norm(x)), keys))
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 32**0.5 + bias).softmax(dim=-1)
        want += weights.unflatten(3, (16, -1)).sum(dim=4).mean(dim=(0, 1, 2)) / 2
    shares = [decision.attention for decision in policy.records[0]]
    assert [list(shares[now]) for now in (0, 2, 19)] == [[], [0, 1], list(range(3, 19))]
    assert list(shares[19].values()) == pytest.approx(want.tolist(), abs=1e-5)


@pytest.mark.parametrize("fault", ["raise", "die"])
def test_a_crash_is_an_error_and_the_run_can_continue(fault, run, tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setenv("TOY_FAULT", fault)
    with pytest.raises(SystemExit, match="the simulator crashed in episode 2 of far"):
        run("--workers", 1, "--episodes", 3, "--out", out)
    monkeypatch.delenv("TOY_FAULT")
    want = by_hand(tmp_path / "run", 3)
    assert logged(out) == [line for line in want if line[:2] != ("far", 2)] and not (out / "results.json").exists()

    with (out / "episodes.jsonl").open("a") as log:
        log.write('{"task": "far", "epi')  # as if killed in the middle of a line
    run("--episodes", 3, "--out", out)
    assert logged(out) == want


def test_other_settings_are_never_mixed_in(run, tmp_path):
    arguments = "--tasks", "near", "--episodes", 1, "--out", tmp_path / "out"
    run(*arguments)
    before = (tmp_path / "out" / "results.json").read_text()
    with pytest.raises(SystemExit, match="differs in: seed"):
        run(*arguments, "--seed", 8)
    random_checkpoint().save(tmp_path / "run")
    with pytest.raises(SystemExit, match="differs in: checkpoint_sha256"):
        run(*arguments)
    assert (tmp_path / "out" / "results.json").read_text() == before


@pytest.mark.parametrize(
    "arguments, message",
    [("--episodes 7", "has 6 start states"), ("--workers 0", "at least 1"), ("--ckpt /no/such/run", "does not exist")],
)
def test_mistakes_get_one_message(run, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(*arguments.split())


@pytest.mark.parametrize("successes, episodes", [(0, 10), (10, 10), (1, 1), (81, 263), (499, 500)])
def test_wilson_bounds_are_where_the_score_test_just_rejects(successes, episodes):
    low, high = wilson_interval(successes, episodes)
    assert 0 <= low < high <= 1
    for p in (low, high):
        assert (successes - episodes * p) ** 2 == pytest.approx(1.96**2 * episodes * p * (1 - p), rel=1e-4, abs=1e-9)
