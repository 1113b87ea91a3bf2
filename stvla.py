"""STVLA on one page: pi0.5, plus geometry tokens, plus a memory of what earlier decisions saw.

    head frames, last K ── frozen VGGT ── compressor ── S ─┐            ┌─ visual segment ──┐
    all cameras, now ───── SigLIP ───────────────────── V ─┴── memory ──┴─ spatial segment ─┼─ Gemma ── expert ── chunk
    instruction, state ──────────────────────────────────────────────────── text segment ───┘

`act` makes one decision of a rollout, and `forward` gives the losses of many decisions in training. They differ only
in where history comes from: `act` gets it as a `State`, and `forward` works it out from a clip's earlier frames.
With `spatial` and `memory` both None, the model is pi0.5, number for number.

Axes: B decisions, V cameras, K window frames, M bank entries, N tokens, L text tokens, D width, H horizon,
A action width, P state width.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from action_expert import ActionExpert, ExpertConfig, Prefix, draw_time
from backbones.paligemma import Gemma, GemmaConfig, SigLIP, SigLIPConfig
from backbones.vggt import VGGT, VGGTConfig
from extended_memory import ExtendedMemory
from memory import Bank, Entries, Memory, MemoryConfig
from spatial import SpatialCompressor, SpatialConfig


@dataclass(frozen=True)
class Config:  # the defaults are the paper's model
    siglip: SigLIPConfig = SigLIPConfig()
    gemma: GemmaConfig = GemmaConfig()
    expert: ExpertConfig = ExpertConfig()
    vggt: VGGTConfig = VGGTConfig()
    spatial: SpatialConfig | None = SpatialConfig()  # None: no VGGT and no spatial tokens
    memory: MemoryConfig | None = MemoryConfig()  # None: no bank
    vocab_size: int = 257_152
    cameras: int = 2  # real ones. pi0.5 also has slots for absent cameras, but masks them, so we never compute them.
    state_dim: int = 0  # Ours: if not 0, the robot's state enters as one token. pi0.5 writes it into the prompt.


PRESETS = {
    "paper": Config(),
    # The same classes, small enough to train from scratch on two CPU cores.
    "tiny": Config(
        SigLIPConfig(image_size=64, patch_size=16, width=64, depth=1, heads=2, mlp_dim=128),
        GemmaConfig(width=64, depth=3, heads=2, head_dim=32, mlp_dim=128),
        ExpertConfig(width=64, depth=3, heads=2, head_dim=32, mlp_dim=128, time_skew=3),
        VGGTConfig(
            image_size=(64, 64),
            width=32,
            heads=1,
            mlp_dim=64,
            encoder_depth=1,
            encoder_storage_tokens=1,
            depth=2,
            num_register_tokens=1,
            register_attention_layers=(0,),
        ),
        SpatialConfig(tokens=4, latent=32, heads=2),
        MemoryConfig(heads=2),
    ),
}


class Prompt(NamedTuple):
    tokens: Tensor  # (B, L), padded on the right to the longest in the batch
    valid: Tensor  # (B, L), False for padding
    state: Tensor  # (B, P), the robot's normalised state


class Inputs(NamedTuple):
    """What the robot senses at one decision."""

    images: Tensor  # (B, V, 3, S, S) uint8, all cameras at SigLIP's size
    head: Tensor  # (B, 3, height, width) uint8, the head camera again, at VGGT's size
    prompt: Prompt


class State(NamedTuple):
    """All that an episode carries from one decision to the next. A part that is switched off has size 0."""

    frames: Tensor  # (B, K - 1, rows, columns, VGGT's width), the last head frames after VGGT's encoder, newest first
    bank: Bank
    clock: Tensor  # (B,), decisions made so far


class Batch(NamedTuple):
    """B decisions to train on, and the earlier ones that their histories need. Each frame appears once per clip.

    Rows are ordered by how much is needed of them. The first B are supervised. The first E >= B can be bank entries.
    All of the F >= E can be in a geometry window.
    """

    images: Tensor  # (E, V, 3, S, S) uint8
    head: Tensor  # (F, 3, height, width) uint8
    windows: Tensor  # (E, K), the rows of `head` in each decision's window, newest first
    slots: Tensor  # (B, M), the rows of `images` in each decision's bank, oldest first; EMPTY where there is none
    prompt: Prompt  # B rows
    actions: Tensor  # (B, H, A), normalised
    clips: Tensor  # (F,), the clip that each row is from. The model has no use for it; augmentation has.
    decisions: Tensor  # (E,), the number of each row's decision in its episode


class Noise(NamedTuple):
    """All that is random in training. Each decision is noised R times, which costs only the expert again."""

    latent: Tensor  # (B, spatial tokens, latent width), for the sample from the bottleneck
    time: Tensor  # (B, R)
    actions: Tensor  # (B, R, H, A)


def prefix_layout(visual: int, spatial: int, text_valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the prefix [visual; spatial; text]: RoPE positions (B, N), validity (B, N) and the mask (B, 1, N, N).

    Paper: the original prefix cannot see the spatial segment, so the pretrained attention pattern is kept.

        query \\ key   visual   spatial   text
        visual         yes      no        yes
        spatial        yes      yes       no        <- this row is ours
        text           yes      no        yes

    Ours: visual and text tokens also keep their pi0.5 positions. Spatial tokens count from 0 again.
    """
    batch, text = text_valid.shape
    index = torch.arange(visual + spatial + text, device=text_valid.device)
    is_text = index >= visual + spatial
    is_spatial = (index >= visual) & ~is_text
    positions = index - visual * is_spatial - spatial * is_text
    valid = F.pad(text_valid, (visual + spatial, 0), value=True)
    sees = torch.where(is_spatial[:, None], ~is_text, ~is_spatial)  # (N queries, N keys)
    return positions.expand(batch, -1), valid, sees & valid[:, None, None]


class STVLA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.gemma.width
        self.siglip = SigLIP(config.siglip)
        self.projector = nn.Linear(config.siglip.width, width)
        self.gemma = Gemma(config.gemma, config.vocab_size)
        self.expert = ActionExpert(config.expert)
        if config.state_dim:
            self.state_proj = nn.Linear(config.state_dim, width)
        if config.spatial:
            self.vggt = VGGT(config.vggt).requires_grad_(False)  # Paper: frozen
            self.spatial = SpatialCompressor(config.spatial, config.vggt.grid, 2 * config.vggt.width, width)
        if config.memory:
            self.memory = (ExtendedMemory if config.memory.extended else Memory)(config.memory, width)

    # ---------------------------------------------------------------------------------- shared by training and acting

    def visual_tokens(self, images: Tensor) -> Tensor:  # (B, V, 3, S, S) uint8 -> (B, V * patches, D)
        tokens = self.projector(self.siglip(images.flatten(0, 1) / 127.5 - 1))  # each camera alone, with shared weights
        return tokens.unflatten(0, images.shape[:2]).flatten(1, 2)

    def prefix(self, fused: Tensor, prompt: Prompt) -> Prefix:
        """Run Gemma over the three segments. `fused` (B, N, D) is [visual; spatial], after the memory."""
        spatial = self.config.spatial.tokens if self.config.spatial else 0
        text, text_valid = self.gemma.embed(prompt.tokens), prompt.valid
        if self.config.state_dim:
            text = torch.cat([self.state_proj(prompt.state)[:, None], text], dim=1)
            text_valid = F.pad(text_valid, (1, 0), value=True)
        positions, valid, mask = prefix_layout(fused.shape[1] - spatial, spatial, text_valid)
        cache, _ = self.gemma(torch.cat([fused, text], dim=1), positions, mask)
        return Prefix(cache, valid, length=valid.sum(dim=1) - spatial)  # actions keep their pi0.5 positions too

    # --------------------------------------------------------------------------------------------------------- acting

    def initial_state(self, batch: int = 1) -> State:
        """Paper: memory is reset at each episode boundary. Starting from this state is the whole of a reset."""
        config, zeros = self.config, self.projector.bias.new_zeros
        earlier = config.spatial.frames - 1 if config.spatial else 0
        capacity, layers = (config.memory.capacity, config.memory.depth) if config.memory else (0, 0)
        tokens = config.cameras * config.siglip.patches + (config.spatial.tokens if config.spatial else 0)
        keys = zeros(batch, capacity, layers, tokens, config.gemma.width, dtype=self.projector.weight.dtype)
        means, decisions = zeros(batch, capacity, config.gemma.width), zeros(batch, capacity, dtype=torch.long)
        return State(
            frames=zeros(batch, earlier, *config.vggt.grid, config.vggt.width),
            bank=Bank(Entries(means, keys, keys.clone(), decisions), valid=zeros(batch, capacity, dtype=torch.bool)),
            clock=zeros(batch, dtype=torch.long),
        )

    def perceive(self, inputs: Inputs, state: State) -> tuple[Tensor, State]:
        """Pixels and history -> the fused tokens [visual; spatial] (B, N, D), and the state for the next decision."""
        frames, bank, clock = state
        x = self.visual_tokens(inputs.images)
        if self.config.spatial:
            # Ours: the current frame goes first, as VGGT's reference view. An episode's first frame fills the window.
            newest = self.vggt.encoder(inputs.head / 255)[:, None]
            window = torch.cat([newest, frames.where(clock.view(-1, 1, 1, 1, 1) > 0, newest)], dim=1)
            frames = window[:, :-1]
            z = self.spatial(self.vggt(window)).mean  # Paper: inference takes the posterior's mean
            x = torch.cat([x, self.spatial.project(z)], dim=1)
        if self.config.memory:
            # Paper: read first, then append. Ours: the entry is X from before the fusion.
            entry, x = self.memory.write(x, clock), self.memory(x, *bank.table())
            bank = self.memory.make_room(bank).append(entry)
        return x, State(frames, bank, clock + 1)

    @torch.no_grad()
    def act(self, inputs: Inputs, state: State, noise: Tensor) -> tuple[Tensor, State]:
        """One decision: noise (B, H, A) becomes a chunk of normalised actions of the same shape."""
        fused, state = self.perceive(inputs, state)
        return self.expert.sample(self.prefix(fused, inputs.prompt), noise), state

    # ------------------------------------------------------------------------------------------------------- training

    def draw_noise(self, count: int, draws: int = 1, generator: torch.Generator | None = None) -> Noise:
        spatial, expert = self.config.spatial, self.config.expert
        return Noise(
            torch.randn((count, spatial.tokens, spatial.latent) if spatial else (count, 0, 0), generator=generator),
            draw_time((count, draws), expert.time_skew, generator),
            torch.randn((count, draws, expert.horizon, expert.action_dim), generator=generator),
        )

    def perceive_clips(self, batch: Batch, noise: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """`perceive` for the B supervised decisions at once, with the two spatial losses in place of a state."""
        now = len(batch.slots)  # rows before this are supervised; later ones are only history, and get no gradient
        x, losses = self.visual_tokens(batch.images[:now]), {}
        with torch.no_grad():
            entries = torch.cat([x, self.visual_tokens(batch.images[now:])])

        if self.config.spatial:
            features = self.vggt(self.vggt.encoder(batch.head / 255)[batch.windows])  # (E, rows, columns, F)
            posterior = self.spatial(features[:now])
            z = posterior.mean if noise is None else posterior.sample(noise)  # Paper: training samples
            x = torch.cat([x, self.spatial.project(z)], dim=1)
            losses = {"recon": self.spatial.reconstruction_loss(z, features[:now]), "kl": posterior.kl()}
            with torch.no_grad():  # Ours: entries hold the means, as they will in a rollout
                means = torch.cat([posterior.mean, self.spatial(features[now:]).mean])
                entries = torch.cat([entries, self.spatial.project(means)], dim=1)

        if self.config.memory:
            x = self.memory(x, self.memory.write(entries, batch.decisions), batch.slots)
        return x, losses

    def forward(self, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """The total `loss`, and its parts."""
        fused, losses = self.perceive_clips(batch, noise.latent if self.training else None)
        draws = noise.time.shape[1]
        prefix, actions = self.prefix(fused, batch.prompt).repeat(draws), batch.actions.repeat_interleave(draws, dim=0)
        total = action = self.expert.loss(prefix, actions, noise.actions.flatten(0, 1), noise.time.flatten()).mean()
        if spatial := self.config.spatial:
            total = action + spatial.recon_weight * losses["recon"] + spatial.kl_weight * losses["kl"]
        return {"loss": total, "action": action, **losses}
