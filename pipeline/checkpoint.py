"""A checkpoint is a folder with everything that acting needs. Nothing in it is pickled.

model.safetensors   every weight, the frozen geometry network's too
config.json         the model's sizes, cameras, stride, normalisation, prompt format, and what it was trained on
tokenizer.model     PaliGemma's tokenizer, for `paper`. The vocabulary of `tiny` is in config.json.
"""

import dataclasses
import hashlib
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from action_expert import ExpertConfig
from backbones.paligemma import GemmaConfig, SigLIPConfig
from backbones.vggt import VGGTConfig
from memory import MemoryConfig
from pipeline.errors import UserError
from pipeline.files import atomic, parse_record, write_json
from pipeline.preprocess import Normaliser, Preprocessor
from pipeline.pretrained import check_fit, locate, read_tensors, read_tokenizer
from pipeline.prompt import Words
from spatial import SpatialConfig
from stvla import STVLA, Config

STAMP = {"format": "stvla-checkpoint", "version": 1}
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

    def save(self, folder: Path) -> None:
        pre = self.preprocessor
        with atomic(folder / "model.safetensors") as partial:
            save_file({name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}, partial)
        if not isinstance(pre.tokenizer, Words):
            (folder / "tokenizer.model").write_bytes(pre.tokenizer.serialized_model_proto())
        record = {
            "training": self.training,
            "model": dataclasses.asdict(pre.config),
            "cameras": pre.cameras,
            "stride": pre.stride,
            "state": dataclasses.asdict(pre.state),
            "action": dataclasses.asdict(pre.action),
            "prompt_format": pre.prompt_format,
            "vocabulary": pre.tokenizer.vocabulary if isinstance(pre.tokenizer, Words) else None,
        }
        write_json(folder / "config.json", STAMP | record)  # last: a folder that has this file is whole
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors lets only the owner read

    @classmethod
    def load(cls, source: str | Path) -> "Checkpoint":
        """Read a run's folder, or a hub repository that holds its files."""
        source = str(source)
        if Path(source).is_file():
            raise UserError(f"{source} is a file, and a checkpoint is a folder. Pass {Path(source).parent} instead.")
        path = locate(source, "config.json")
        record = parse_record(path.read_bytes(), path, STAMP)
        try:
            words = record["vocabulary"]
            preprocessor = Preprocessor(
                config=parse_config(record["model"]),
                cameras=tuple(record["cameras"]),
                stride=record["stride"],
                state=Normaliser(**record["state"]),
                action=Normaliser(**record["action"]),
                prompt_format=record["prompt_format"],
                tokenizer=read_tokenizer(locate(source, "tokenizer.model")) if words is None else Words(words),
            )
            training = record["training"]
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is incomplete ({error!r}). Restore it from a copy.") from None
        with torch.device("meta"):  # shapes only: initial values would be thrown away
            model = STVLA(preprocessor.config)
        tensors = read_tensors(locate(source, "model.safetensors"))
        check_fit(model, tensors, f"the model in {path}")
        # Copies, so that a running policy does not depend on the file staying as it is.
        model.load_state_dict({name: tensor.clone() for name, tensor in tensors.items()}, assign=True)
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
    for name in ("config.json", "model.safetensors"):
        with locate(source, name).open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
