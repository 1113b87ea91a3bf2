"""A task, and one episode of it to be run: in a simulator, or on the robot."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Task:
    name: str
    suite: str
    instruction: str
    max_steps: int  # the episode ends after this many actions


class Job(NamedTuple):
    task: Task
    episode: int

    def seed(self, *purpose: object) -> int:
        """A seed that depends on the task, the episode number and the purpose, and not on who runs it or when."""
        digest = hashlib.sha256(repr((self.task.name, self.episode, *purpose)).encode()).digest()
        return int.from_bytes(digest[:7])
