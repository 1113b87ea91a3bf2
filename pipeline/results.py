"""An evaluation's record: a log that grows by one line per episode, and the scores that are counted from it."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.files import atomic, parse_record, write_json
from pipeline.jobs import Job

LOG_STAMP = {"format": "stvla-episodes", "version": 1}
STAMP = {"format": "stvla-results", "version": 1}
USUAL = ("task", "episode", "success", "steps", "instruction")  # in an episode's record, these are no further measures


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """The 95% interval for a success rate. Unlike rate +- 2 standard errors, it stays honest at 10 of 10."""
    z = 1.959964
    centre = (successes + z**2 / 2) / (episodes + z**2)
    half = z * math.sqrt(successes * (episodes - successes) / episodes + z**2 / 4) / (episodes + z**2)
    return max(centre - half, 0), min(centre + half, 1)


def measures(records: Sequence[dict[str, Any]]) -> dict[str, float]:
    """What all these episodes report beside success: a count of each bool, and a mean of each float."""
    names = [name for name in records[0] if name not in USUAL and all(name in record for record in records)]
    totals = {name: sum(record[name] for record in records) for name in names}
    return {name: total if isinstance(total, int) else round(total / len(records), 4) for name, total in totals.items()}


def score(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    successes, episodes = sum(record["success"] for record in records), len(records)
    interval = [round(bound, 4) for bound in wilson_interval(successes, episodes)]
    return {"successes": successes, "episodes": episodes, "interval95": interval, **measures(records)}


class Results:
    """Opens the log in `folder`, or starts one. Its first line holds the settings that the others were run with."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self.settings, self.log = folder, settings, folder / "episodes.jsonl"
        if not self.log.exists():
            with atomic(self.log) as partial:
                partial.write_text(json.dumps(LOG_STAMP | settings) + "\n", encoding="utf-8")
        text = self.log.read_bytes()
        whole = text[: text.rfind(b"\n") + 1]  # a kill can leave half a line, and then that episode is run again
        header, _, lines = whole.partition(b"\n")
        earlier = parse_record(header, self.log, LOG_STAMP)
        if changed := [key for key in (earlier | settings) if earlier.get(key) != (LOG_STAMP | settings).get(key)]:
            raise UserError(f"{folder} holds an evaluation that differs in: {', '.join(changed)}. Pass another --out.")
        try:
            records = [json.loads(line) for line in lines.splitlines() if line.strip()]
            self.records = {(record["task"], record["episode"]): record for record in records}
            self.outcomes = {key: record["success"] for key, record in self.records.items()}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.log} has a damaged line ({error!r}). Remove it, or pass another --out.") from None
        if whole != text:
            with self.log.open("r+b") as file:
                file.truncate(len(whole))

    def has(self, job: Job) -> bool:
        return (job.task.name, job.episode) in self.outcomes

    def add(self, job: Job, outcome: dict[str, Any]) -> None:
        """`outcome` has "success", "steps", and whatever else the benchmark measures."""
        key, record = (job.task.name, job.episode), {"task": job.task.name, "episode": job.episode, **outcome}
        self.records[key], self.outcomes[key] = record, outcome["success"]
        with self.log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def finish(self, jobs: Sequence[Job], checkpoint: str) -> str:
        """Write results.json for these episodes, all of which are done, and return it as a table."""

        def count(chosen: Sequence[Job]) -> dict[str, Any]:
            return score([self.records[job.task.name, job.episode] for job in chosen])

        tasks, suites, rows = {}, {}, []
        for suite in dict.fromkeys(job.task.suite for job in jobs):
            in_suite = [job for job in jobs if job.task.suite == suite]
            for task in dict.fromkeys(job.task for job in in_suite):
                counts = count([job for job in in_suite if job.task == task])
                tasks[task.name] = counts | {"suite": suite, "max_steps": task.max_steps}
                rows.append((f"  {task.name}", counts))
            suites[suite] = count(in_suite)
            rows.append((suite, suites[suite]))
        record = {**self.settings, "checkpoint": checkpoint, "tasks": tasks, "suites": suites}
        write_json(self.folder / "results.json", STAMP | record)

        lines = ["successes    rate   95% interval"]
        for name, each in rows:
            (low, high), fraction = each["interval95"], f"{each['successes']}/{each['episodes']}"
            others = "".join(
                f"   ({key} {value}/{each['episodes']})" if isinstance(value, int) else f"   ({key} {value:.1%})"
                for key, value in list(each.items())[3:]
            )
            rate = each["successes"] / each["episodes"]
            lines.append(f"{fraction:>9}  {rate:6.1%}   {low:4.0%} to {high:4.0%}   {name}{others}")
        if len(suites) > 1:
            # As in the paper, each suite weighs the same, though libero_90 has nine times the episodes.
            mean = sum(each["successes"] / each["episodes"] for each in suites.values()) / len(suites)
            lines.append(f"{'':9}  {mean:6.1%}   {'':12}   mean of {', '.join(suites)}")
        return "\n".join(lines)
