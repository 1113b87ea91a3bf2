"""A checkpoint that acts. The model holds no episode state, so this class does: one row per environment.

policy = Policy.load("runs/libero-tiny-1")
policy.reset()                              # at the start of every episode
actions = policy.act(observation)           # execute actions[: policy.stride], then call again
"""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline import fast
from pipeline.checkpoint import Checkpoint
from pipeline.device import best_device, cast_frozen, compute_dtype, is_large, map_tensors, precision, to_device
from pipeline.errors import UserError
from stvla import Inputs, State

Observation = Mapping[str, Any]  # {"images": {camera: (height, width, 3) uint8}, "state": (P,), "instruction": str}


def as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # ragged lists. No check accepts what we return for them.
        return np.array(None)


class Policy:
    def __init__(self, checkpoint: Checkpoint, device: str | None = None, compile: bool = False) -> None:
        self.device = torch.device(device) if device else best_device()
        self.dtype = compute_dtype(self.device, checkpoint.model.config)
        self.model = checkpoint.model.requires_grad_(False).eval()
        if is_large(self.model.config):
            fast.tabulate_time(self.model.expert, self.dtype)
        cast_frozen(self.model, self.dtype)
        self.model.to(self.device)
        if compile:
            fast.compile_decision(self.model)
        elif self.device.type == "cpu" and self.dtype == torch.bfloat16:
            fast.pack_weights(self.model)
            fast.keep_freed_memory()
        self.preprocessor = checkpoint.preprocessor
        self.stride = self.preprocessor.stride
        self.rows: dict[Hashable, tuple[State, torch.Generator]] = {}  # each environment's history, and its noise

    @classmethod
    def load(cls, source: str | Path, device: str | None = None, compile: bool = False) -> "Policy":
        return cls(Checkpoint.load(source), device, compile)

    def reset(self, row: Hashable | None = None, seed: int = 0) -> None:
        """Start a new episode in one row or, by default, in all. Its noise then depends on `seed` alone."""
        for key in {0, *self.rows} if row is None else {row}:
            self.rows[key] = self.model.initial_state(), torch.Generator().manual_seed(seed)

    def forget(self, row: Hashable = 0) -> None:
        """Empty a running episode's bank, to see what the policy does without it."""
        state, generator = self.rows[row]
        self.rows[row] = state._replace(bank=self.model.initial_state().bank), generator

    def act(self, observation: Observation) -> np.ndarray:
        """One decision: a chunk of actions (horizon, action width), in the robot's own units."""
        return self.act_batch({0: observation})[0]

    def act_batch(self, observations: Mapping[Any, Observation]) -> dict[Any, np.ndarray]:
        """One decision for each of the given rows, in one pass through the model. Other rows are left as they are."""
        pre, seen = self.preprocessor, list(observations.values())
        for observation in seen:
            self.check(observation)
        robots = np.array([each["state"] for each in seen], np.float32)
        inputs = Inputs(
            *pre.pictures([[np.asarray(each["images"][camera]) for camera in pre.cameras] for each in seen]),
            pre.prompt([each["instruction"] for each in seen], robots),
        )
        for row in observations.keys() - self.rows.keys():
            self.reset(row)
        states, generators = zip(*(self.rows[row] for row in observations), strict=True)
        # Each row draws from its own generator, so its noise does not depend on what else is in the batch.
        shape = pre.config.expert.horizon, pre.config.expert.action_dim
        noise = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
        state = map_tensors(lambda *parts: torch.cat(parts), *states)

        with precision(self.device, self.dtype):
            actions, state = self.model.act(to_device(inputs, self.device), state, noise.to(self.device))
        if not actions.isfinite().all():
            raise UserError("the policy's actions are not finite. Its weights are damaged: use another checkpoint.")

        for i, row in enumerate(observations):
            self.rows[row] = map_tensors(lambda part, i=i: part[i : i + 1].clone(), state), generators[i]
        return dict(zip(observations, pre.decode_actions(actions, robots), strict=True))

    def check(self, observation: Observation) -> None:
        """Refuse what would otherwise fail deep inside the model or, worse, run and give nonsense."""
        for key in ("images", "state", "instruction"):
            if key not in observation:
                raise UserError(f"the observation has no {key!r}. It needs 'images', 'state' and 'instruction'.")
        for camera in self.preprocessor.cameras:
            if not isinstance(observation["images"], Mapping) or camera not in observation["images"]:
                raise UserError(f"camera {camera!r} is missing. Give 'images' the keys {self.preprocessor.cameras}.")
            image = as_array(observation["images"][camera])
            if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
                raise UserError(f"camera {camera!r} gave {image.dtype} {image.shape}. Pass uint8 (height, width, 3).")
        state, width = as_array(observation["state"]), len(self.preprocessor.state.low)
        if state.shape != (width,):
            raise UserError(f"the state has shape {state.shape}. This checkpoint needs ({width},).")
        if state.dtype.kind not in "iuf" or not np.isfinite(state).all():
            raise UserError(f"the state is {state}. Pass finite numbers.")
        if not isinstance(observation["instruction"], str) or not observation["instruction"].strip():
            raise UserError("the instruction is blank or not a string. Say what the robot should do.")
        self.preprocessor.prompt([observation["instruction"]], state[None])  # it may be too long
