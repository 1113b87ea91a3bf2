"""From an instruction, and perhaps the robot's state, to token ids.

The prompt format belongs to a checkpoint, not to the architecture. With the wrong one a policy raises no error; it
just fails. So the format and the tokenizer are saved with the weights.
"""

import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
from sentencepiece import SentencePieceProcessor

from pipeline.errors import UserError

# state:   "Task: ..., State: 131 243 ...;\nAction: ", as pi0.5 was pretrained.
# state32: the same with the state zero-padded to 32 numbers, as LeRobot wrote it before version 0.5.
# plain:   the instruction alone, as in openpi's pi05_libero. The policy never learns the state.
# token:   Ours. The instruction alone, and the state as one linear token. A model that starts from scratch would
#          have to discover that "131" lies next to "132", and a few demonstrations do not teach that.
PromptFormat = Literal["state", "state32", "plain", "token"]

PAD, UNKNOWN, BOS = 0, 1, 2  # PAD and BOS are PaliGemma's
MAX_TOKENS = 200  # pi0.5's text slots


def prompt_pieces(prompt_format: PromptFormat, instruction: str, state: np.ndarray) -> list[str]:
    """The strings that are encoded, each by a call of its own. `state` is already normalised."""
    task = instruction.strip().replace("_", " ").replace("\n", " ").replace("\N{NO-BREAK SPACE}", " ")
    if prompt_format in ("plain", "token"):
        return [task, "\n"]
    if prompt_format == "state32":
        state = np.pad(state, (0, 32 - len(state)))
    bins = np.clip(np.floor(128 * state) + 128, -1, 255).astype(int)  # pi0.5: 256 bins over [-1, 1], and -1 below them
    return [f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "]


class Words:
    """The tokenizer of `tiny`, which needs no download: one id per word seen in training, and one for all others."""

    def __init__(self, vocabulary: Iterable[str]) -> None:
        self.vocabulary = list(vocabulary)
        self.ids = {word: index for index, word in enumerate(self.vocabulary, start=BOS + 1)}

    @classmethod
    def fit(cls, prompt_format: PromptFormat, instructions: Iterable[str]) -> "Words":
        texts = [piece for text in set(instructions) for piece in prompt_pieces(prompt_format, text, np.zeros(0))]
        if prompt_format in ("state", "state32"):
            texts += map(str, range(-1, 256))
        return cls(sorted({word for text in texts for word in cls.split(text)}))

    @staticmethod
    def split(text: str) -> list[str]:
        return re.findall(r"-\d+|\w+", text.casefold())

    def encode(self, text: str) -> list[int]:
        return [self.ids.get(word, UNKNOWN) for word in self.split(text)]

    def vocab_size(self) -> int:
        return BOS + 1 + len(self.vocabulary)


Tokenizer = Words | SentencePieceProcessor


def encode_prompt(tokenizer: Tokenizer, prompt_format: PromptFormat, instruction: str, state: np.ndarray) -> list[int]:
    tokens = [BOS]
    for piece in prompt_pieces(prompt_format, instruction, state):
        tokens += tokenizer.encode(piece)
    if len(tokens) > MAX_TOKENS:  # cutting it would silently drop the state, which comes last
        raise UserError(f"the prompt has {len(tokens)} tokens, and {MAX_TOKENS} fit. Shorten {instruction[:40]!r}...")
    return tokens
