"""What `train.py` does after training on the built-in world: score the policy, and show what its bank is for."""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from envs import BENCHMARKS
from eval import Options, advance, begin, decide, evaluate
from pipeline.files import atomic
from pipeline.jobs import Job
from pipeline.policy import Policy

BENCH = BENCHMARKS["tabletop"]
INK, GOOD, BAD = "#24292f", "#1a7f37", "#cf222e"
MARGIN = 30  # pixels, for the titles


def play(policy: Policy, job: Job, options: Options) -> list[Image.Image]:
    """Run one episode of an evaluation again, here, and return its video with the outcome on the last frame."""
    env = BENCH.env(job.task)
    policy.reset(seed=job.seed("noise", options.seed))
    observation, outcome = begin(env, job, options.seed)[0], None
    while outcome is None:
        observation, outcome = advance(env, decide(policy, {0: observation}, options)[0])
    frames = [Image.fromarray(frame) for frame in env.video()]
    word, colour = ("success", GOOD) if outcome["success"] else ("failure", BAD)
    draw, (width, height) = ImageDraw.Draw(frames[-1]), frames[-1].size
    draw.rectangle((0, height - MARGIN, width, height), colour)
    draw.text((width / 2, height - MARGIN / 2), word, "white", ImageFont.load_default(17), anchor="mm")
    return frames


def write_gif(rows: dict[str, list[list[Image.Image]]], titles: list[str], path: Path) -> None:
    """Videos in a grid, with a name for each row and a title for each column. Those that end early stand still."""
    videos = [video for row in rows.values() for video in row]
    cell, font = videos[0][0].width + 6, ImageFont.load_default(17)
    board = Image.new("RGB", (MARGIN + cell * len(titles), MARGIN + cell * len(rows)), "white")
    for column, title in enumerate(titles):
        ImageDraw.Draw(board).text((MARGIN + cell * (column + 0.5), MARGIN / 2), title, INK, font, anchor="mm")
    for row, name in enumerate(rows):
        label = Image.new("RGB", (cell, MARGIN), "white")
        ImageDraw.Draw(label).text((cell / 2, MARGIN / 2), name, INK, font, anchor="mm")
        board.paste(label.rotate(90, expand=True), (0, MARGIN + cell * row))

    frames = []
    for step in range(max(map(len, videos))):
        for index, video in enumerate(videos):
            row, column = divmod(index, len(titles))
            board.paste(video[min(step, len(video) - 1)], (MARGIN + cell * column, MARGIN + cell * row))
        frames.append(board.copy())
    # One palette for all frames. With one each, the colours would flicker and the file would be several times larger.
    sample = np.vstack([np.asarray(frame) for frame in frames[::-4] + frames[:1]])
    palette = Image.fromarray(sample).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    milliseconds = np.full(len(frames), 1000 // BENCH.fps)
    milliseconds[[0, -1]] = 1500, 2500  # time to take in the cue, and the outcome
    with atomic(path) as partial:
        frames[0].save(partial, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds.tolist(), loop=0)


def show(folder: Path, tasks: list[str]) -> None:
    options, policy = Options(str(folder)), Policy.load(folder)
    has_memory = policy.model.config.memory is not None
    runs = {"with memory" if has_memory else "no memory": options}
    if has_memory:  # the same weights, as a control. Fewer episodes are enough to see a fall to chance.
        runs["bank emptied"] = replace(options, blank_memory=True, episodes=BENCH.quick_trials // 2)
    results = []
    for name, run in runs.items():
        print(f"\nEvaluation, {name}:", flush=True)
        results.append(evaluate(run))

    # Show a typical episode of each task: the first that ended in the most common way, in both rows together.
    first, last = results[0].outcomes, results[-1].outcomes
    jobs = []
    for task in BENCH.select(tasks):
        endings = [(first[key], last[key]) for key in sorted(last) if key[0] == task.name]
        jobs.append(Job(task, endings.index(statistics.mode(endings))))
    rows = {name: [play(policy, job, run) for job in jobs] for name, run in runs.items()}
    write_gif(rows, [job.task.instruction for job in jobs], folder / "episodes.gif")
    print(f"\nTable:     {results[0].folder / 'results.json'}")
    print(f"Loss plot: {folder / 'loss.png'}\nGIF:       {folder / 'episodes.gif'}")
