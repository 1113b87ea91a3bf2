"""A checkpoint is a folder with everything that acting needs. Nothing in it is pickled.

model.safetensors   every weight, the frozen geometry network's too
config.json         the model's sizes, cameras, stride, normalisation, prompt format, and what it was trained on
tokenizer.model     PaliGemma's tokenizer, for `paper`. The vocabulary of `tiny` is in config.json.
"""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from action_expert import ExpertConfig
from backbones.paligemma import GemmaConfig, SigLIPConfig
from backbones.vggt import VGGTConfig
from memory import MemoryConfig
from pipeline.errors import UserError
from pipeline.files import atomic, parse_record, write_json
from pipeline.hub import download_model, locate
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.pretrained import Tensors, assign, read_tensors, read_tokenizer, write_tensors
from pipeline.prompt import PromptFormat, Words
from pipeline.released import is_released, read_released
from spatial import SpatialConfig
from stvla import STVLA, Config

STAMP = {"format": "stvla-checkpoint", "version": 2}
SMALL_FILES = ("*.json", "*processor*.safetensors", "tokenizer.model")  # from the hub, these come before the weights
COPIED_BYTES = 2**30
PARTS = {
    "siglip": SigLIPConfig,
    "gemma": GemmaConfig,
    "expert": ExpertConfig,
    "vggt": VGGTConfig,
    "spatial": SpatialConfig,
    "memory": MemoryConfig,
}


class Checkpoint(NamedTuple):
    model: STVLA
    preprocessor: Preprocessor
    training: dict[str, Any]  # where it came from: at least "bench", "tasks" and "preset"

    def save(self, folder: Path, weights: Tensors | None = None) -> None:
        """Training passes its own `weights`: gathered from all processes, averaged, or with adapters merged in."""
        pre = self.preprocessor
        write_tensors(folder / "model.safetensors", weights or self.model.state_dict())
        if not isinstance(pre.tokenizer, Words):
            with atomic(folder / "tokenizer.model") as temporary:
                temporary.write_bytes(pre.tokenizer.serialized_model_proto())
        record = {
            "training": self.training,
            "model": dataclasses.asdict(pre.config),
            "cameras": pre.cameras,
            "stride": pre.stride,
            "state": dataclasses.asdict(pre.state),
            "action": dataclasses.asdict(pre.action),
            "delta": pre.delta,
            "prompt_format": pre.prompt_format,
            "vocabulary": pre.tokenizer.vocabulary if isinstance(pre.tokenizer, Words) else None,
        }
        write_json(folder / "config.json", STAMP | record)  # last: a folder that has this file is whole

    @classmethod
    def load(
        cls,
        source: str | Path,
        bench: str | None = None,
        prompt: PromptFormat | None = None,
        tokenizer: str | None = None,
    ) -> "Checkpoint":
        """Read a run's folder, or a hub repository that holds its files.

        It may also be a released pi0.5 fine-tune. The other arguments give what those do not say of themselves.
        """
        source = str(source)
        if Path(source).is_file():
            raise UserError(f"{source} is a file, and a checkpoint is a folder. Pass {Path(source).parent} instead.")
        folder = download_model(source, SMALL_FILES)
        if is_released(folder):
            return cls(*read_released(folder, source, bench, prompt, tokenizer))
        if prompt or tokenizer:
            raise UserError(f"{source} has its own prompt format and tokenizer. Leave out --prompt and --tokenizer.")
        path = locate(folder, "config.json")
        record = parse_record(path.read_bytes(), path, STAMP)
        try:
            if record["version"] == 1:  # it had only absolute actions, and only the paper's memory
                record["delta"], memory = [], record["model"]["memory"]
                record["model"]["memory"] = memory and memory | {"extended": False}
            words = record["vocabulary"]
            preprocessor = Preprocessor(
                config=parse_config(record["model"]),
                cameras=tuple(record["cameras"]),
                stride=record["stride"],
                state=Normaliser(**record["state"]),
                action=Normaliser(**record["action"]),
                prompt_format=record["prompt_format"],
                tokenizer=read_tokenizer(locate(folder, "tokenizer.model")) if words is None else Words(words),
                delta=tuple(record["delta"]),
            )
            training = record["training"]
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is incomplete ({error!r}). Restore it from a copy.") from None
        with torch.device("meta"):  # shapes only: initial values would be thrown away
            model = STVLA(preprocessor.config)
        weights = locate(source, "model.safetensors")
        tensors = read_tensors(weights)
        if (
            weights.stat().st_size < COPIED_BYTES
        ):  # a copy lets the file change under a running policy, where that is cheap
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        assign(model, tensors, f"the model in {path}")
        return cls(model.eval(), preprocessor, training)


def parse_config(record: dict[str, Any]) -> Config:
    def parse(kind: Any, values: dict[str, Any]) -> Any:
        # Every field must be there: today's default may not be what these weights were trained with.
        if missing := {field.name for field in dataclasses.fields(kind)} - set(values):
            raise KeyError(*sorted(missing))
        return kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in values.items()})

    parts = {name: None if record[name] is None else parse(kind, record[name]) for name, kind in PARTS.items()}
    return parse(Config, record | parts)


def fingerprint(source: str) -> str:
    """A hash of the weights and settings, by which results name the checkpoint that they belong to."""
    total = hashlib.sha256()
    config = download_model(source, SMALL_FILES) / "config.json"  # some of openpi's folders have none
    for path in filter(Path.exists, [config, locate(source, "model.safetensors")]):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
