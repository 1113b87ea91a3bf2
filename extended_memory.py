"""Ours, and not in the paper: a memory that knows order and outlasts its window, in the same 16 entries.

The paper's bank is a set, and it forgets whatever is older than its capacity. Two changes to `Memory` mend that:

    order    an entry's keys and values also hold the number of the decision that wrote it;
    span     a full bank drops its most redundant entry, and not its oldest.

`train.py --memory extended` uses it. It is also the worked example of a fork: a subclass, and a switch in the config.

Axes: B batch, M entries of a bank, T earlier decisions, E entries in all, N tokens of a decision, D width.
"""

import torch
from torch import Tensor, nn

from action_expert import time_embedding
from memory import EMPTY, Bank, Entries, Memory, MemoryConfig, novelty

DECISIONS_PER_UNIT = 250  # so that the periods of the time embedding run from 1 decision to 1,000
SAME = 1e-3  # less novelty than this is none. Otherwise rounding would choose among identical entries.


def most_redundant_first(means: Tensor, valid: Tensor) -> Tensor:  # (B, M, D), (B, M) -> (B, M)
    """A new order of the slots: first the one to give up, and then the rest as they were.

    That is an unused slot or, failing one, the entry that adds least to the entry before it. So of a long stretch in
    which little happens, only the start stays. The episode's first entry has none before it, and always stays.
    """
    added = novelty(means[:, 1:], means[:, :-1]).clamp_min(SAME)
    added = torch.cat([torch.full_like(means[:, :1, 0], torch.inf), added], dim=1)
    dropped = added.where(valid, 0).argmin(dim=1, keepdim=True)  # the oldest, among equals
    slot = torch.arange(means.shape[1], device=means.device)
    return torch.where(slot == 0, dropped, slot - (slot <= dropped).long())


class ExtendedMemory(Memory):
    def __init__(self, config: MemoryConfig, width: int) -> None:
        super().__init__(config, width)
        self.when = nn.Linear(width, width)

    def write(self, x: Tensor, decisions: Tensor) -> Entries:
        # The time of writing never changes, as an age would. So keys and values are still computed only once.
        stamp = self.when(time_embedding(decisions / DECISIONS_PER_UNIT, x.shape[2]))
        # The means go without it: the score and the eviction compare what was seen, and not when.
        return super().write(x + stamp[:, None], decisions)._replace(means=x.float().mean(dim=1))

    def make_room(self, bank: Bank) -> Bank:
        order = most_redundant_first(bank.entries.means, bank.valid)
        banks = torch.arange(len(order), device=order.device)[:, None]
        return Bank(Entries(*(part[banks, order] for part in bank.entries)), bank.valid[banks, order])

    def forward(self, now: Tensor, entries: Entries, slots: Tensor) -> Tensor:
        """In training, `slots` (B, T) lists all earlier decisions, since what a bank holds depends on them all.

        We replay the episode's evictions on the row numbers. In a rollout T = M, and there is nothing to replay.
        """
        held = slots[:, : self.config.capacity]
        for new in range(self.config.capacity, slots.shape[1]):
            order = most_redundant_first(entries.means[held], held != EMPTY)
            held = torch.cat([held.gather(1, order[:, 1:]), slots[:, new, None]], dim=1)
        return super().forward(now, entries, held)
