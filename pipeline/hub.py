"""Files by path or by hub id. What is in the hub's cache also works offline."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError

from pipeline.errors import UserError

DEFAULTS = {  # option: (the repository, the file to take from there), with the small and the gated ones first
    "tokenizer": ("google/paligemma-3b-pt-224", "tokenizer.model"),
    "vggt": ("facebook/VGGT-Omega", "vggt_omega_1b_512.pt"),
    "pi05": ("lerobot/pi05_base", "model.safetensors"),
}
TERMS = {  # of the gated repositories that we use by default, and the way round each
    "facebook/VGGT-Omega": "It is under the FAIR Noncommercial Research License, which also covers what it outputs. "
    "--no-spatial trains without it.",
    "google/paligemma-3b-pt-224": "It is under the Gemma terms. Or pass --tokenizer with a copy of the open "
    "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model.",
}


def is_hub_id(source: str) -> bool:
    """Whether it reads as owner/name. If a folder called `owner` is here, it was meant as a path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not Path(source).parent.exists()


@contextmanager
def asking(source: str, what: str, page: str = "") -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise UserError(
            f"{source} is gated. Ask for access at https://huggingface.co/{page}{source} and run `hf auth login`. "
            + TERMS.get(source, "Its licence is on that page.")
        ) from None
    except Exception as error:  # the hub's client passes on those of whichever HTTP library it uses
        raise UserError(
            f"{source} is no local path, and the hub did not give {what} ({type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}). Check the name, the connection and the free disk space."
        ) from None


def locate(source: str | Path, filename: str) -> Path:
    """The file that `source` stands for: itself, `filename` in that folder, or `filename` in that hub repository."""
    if isinstance(source, str) and is_hub_id(source):
        with asking(source, filename):
            return Path(hf_hub_download(source, filename))
    path = Path(source).expanduser()
    path = path / filename if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path.")
    return path


def check_access(source: str, filename: str) -> None:
    """Insist that `locate` would succeed, without downloading anything."""
    if not is_hub_id(source):
        locate(source, filename)
    elif not isinstance(try_to_load_from_cache(source, filename), str):
        with asking(source, filename):
            get_hf_file_metadata(hf_hub_url(source, filename))


def download_model(source: str, patterns: Sequence[str]) -> Path:
    """A folder with those files of a model that match."""
    if not is_hub_id(source):
        return Path(source).expanduser()
    with asking(source, "the model"):
        return Path(snapshot_download(source, allow_patterns=list(patterns)))


def download_data(source: str, patterns: Sequence[str]) -> Path:
    with asking(source, "the data set", page="datasets/"):
        return Path(snapshot_download(source, repo_type="dataset", allow_patterns=list(patterns)))
