"""The card that stands for each architecture, with its maker's figures."""

from typing import NamedTuple

from ..device import Device


class Card(NamedTuple):
    arch: str
    name: str
    multiprocessors: int
    shared_kib: int  # the most that one thread block may use
    warp_size: int

    @property
    def device(self) -> Device:
        return Device(arch=self.arch, multiprocessors=self.multiprocessors, shared_memory=self.shared_kib * 1024)


CARDS = {
    card.arch: card
    for card in (
        Card("gfx942", "MI300X", 304, 64, 64),
        Card("gfx950", "MI355X", 256, 160, 64),
        Card("gfx1100", "RX 7900 XTX", 48, 64, 32),  # ROCm counts its 96 compute units in pairs
        Card("sm_80", "A100", 108, 163, 32),
        Card("sm_86", "RTX 3090", 82, 99, 32),
        Card("sm_89", "RTX 4090", 128, 99, 32),
        Card("sm_90", "H100", 132, 227, 32),
        Card("sm_100", "B200", 148, 227, 32),
        Card("sm_120", "RTX 5090", 170, 99, 32),
    )
}
