"""Loads and stores of one slot a row. Slots are int64, so their products with strides cannot overflow."""

from torch import Tensor

from ..backends.device import Device
from ..backends.torch.stores import store
from .heads import Heads


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return Device.of(tensor.device).arch == "cpu"


def load_rows(source: Tensor, slots: Tensor) -> Tensor:
    """A new tensor. Rows that do not move name slot 0, which a pool of no slots lacks."""
    return source[slots] if len(source) else source.new_zeros(len(slots), *source.shape[1:])


def store_rows(target: Tensor, slots: Tensor, values: Tensor, mask: Tensor) -> None:
    store(target, (slots,), values, mask, on_host=is_on_host(target))


def store_channels(target: Tensor, slots: Tensor, values: Tensor, mask: Tensor, heads: Heads, axis: int) -> None:
    """`values` has only the channels of `heads`."""
    for view, part in zip(heads.channels_in(target, axis), values.split(heads.channel_counts, axis), strict=True):
        store_rows(view, slots, part, mask)
