"""What calls return, and of which kind of array."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from attngen.base.arrays import DeviceArray, View, as_torch, is_torch
from attngen.runtime.device import Device, Memory


@dataclass(frozen=True, eq=False)
class AttentionState:
    """An output, with what `merge_states` needs to join it with others. Unpacks as `out, lse`.

    Attributes:
        out: The output.
        lse: Each row's log-sum-exp of scores: float32 [batch, heads, q_len], natural logarithm.
        layout: That of `out`. If None, `merge_states` reads it off the shapes.
    """

    out: Any
    lse: Any
    layout: str | None = field(default=None, kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.out, self.lse))


def first_home(views: Iterable[View | None]) -> str:
    """Where a call's arrays live, such as "torch", "host" or "cupy+torch+ours".

    The call runs on the stream of the library that comes first. DeviceArrays, "ours", come last.
    """
    on_device = [view for view in views if view and view.home != "host"]
    homes = dict.fromkeys("ours" if view.owner else view.home for view in on_device)
    return "+".join(sorted(homes, key=lambda home: home == "ours")) or "host"


def leader_of(given: Iterable[Any], views: Iterable[View | None]) -> tuple[Any, str]:
    """The array whose kind results take, and its home: the first on a device, or else the first."""
    pairs = [(x, view.home) for x, view in zip(given, views, strict=True) if view]
    return next((pair for pair in pairs if pair[1] != "host"), pairs[0])


def like(leader: Any, home: str, view: View, device: Device, memory: Memory) -> Any:
    if isinstance(leader, DeviceArray):
        return DeviceArray(view, device)
    if home != "host":
        return view.data
    # A new memory would check for faults at once, while the kernel could still report more.
    array = memory.download(view)
    return as_torch(array) if is_torch(leader) else array
