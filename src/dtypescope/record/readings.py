"""Statistics that stay on their device until the trace ends, so that watching adds no sync per op."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from dtypescope.data.dtypes import short_name
from dtypescope.record import private

MEASURABLE = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_PACK_EVERY = 1024  # each scalar holds a whole allocator block until it is packed


class _DtypeNames(dict[torch.dtype, str]):
    def __missing__(self, dtype: torch.dtype) -> str:
        name = self[dtype] = short_name(str(dtype))
        return name


DTYPE_NAMES = _DtypeNames()


@dataclass(slots=True)
class _Column:
    """Scalars of one dtype on one device."""

    loose: list[torch.Tensor] = field(default_factory=list)
    packed: list[torch.Tensor] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    size: int = 0

    def pack(self) -> None:
        if self.loose:
            loose, self.loose = self.loose, []
            with unobserved():
                self.packed.append(torch.stack(loose))


Reading = tuple[_Column, int]


class Readings:
    def __init__(self) -> None:
        self._columns: dict[tuple[torch.dtype, int], _Column] = {}

    def keep(self, *scalars: torch.Tensor) -> Reading:
        """Keep scalars of one dtype and device, for `value` to give after `fetch`."""
        key = (scalars[0].dtype, scalars[0].get_device())
        column = self._columns.get(key) or self._columns.setdefault(key, _Column())
        start = column.size
        column.size += len(scalars)
        column.loose += scalars
        if len(column.loose) >= _PACK_EVERY:
            column.pack()
        return column, start

    def extremes(self, tensor: torch.Tensor) -> Reading:
        """The minimum and maximum. Both are NaN if any element is."""
        if not tensor.is_contiguous():
            # aminmax would copy it; in stride order, a transposed tensor is contiguous again.
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        return self.keep(*torch.aminmax(tensor))

    def fetch(self) -> None:
        """Bring everything to the host, with one transfer per dtype and device."""
        with unobserved():
            for column in self._columns.values():
                column.pack()
                if column.packed:
                    column.values += torch.cat(column.packed).tolist()
                    column.packed.clear()


def value(reading: Reading, offset: int = 0) -> float:
    column, start = reading
    number = float(column.values[start + offset])
    return math.nan if number != number else number  # the one NaN object, so that traces compare equal


def peak(extremes: Reading) -> float:
    return max(abs(value(extremes)), abs(value(extremes, 1)))


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own arithmetic, hidden from every mode and tensor subclass. Callers detach their inputs."""
    with private.without_modes(), private.without_torch_function():
        yield


def has_values(tensor: torch.Tensor) -> bool:
    """False for fake, meta, nested and empty tensors, and for subclasses that wrap their data."""
    subclass_hook = type(tensor).__torch_dispatch__
    return (
        subclass_hook is torch.Tensor.__torch_dispatch__
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.layout is torch.strided
        and tensor.numel() > 0
    )


def real_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's local values as plain real numbers, if it has any. Call it inside `unobserved`."""
    tensor = private.local_part(tensor)
    if not has_values(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in MEASURABLE else tensor.float()


def sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """At most `size` evenly spread elements; the stride is coprime with the total, so it visits every column."""
    flat, total = tensor.reshape(-1), tensor.numel()
    if total <= size:
        return flat
    stride = -(-total // size)
    while math.gcd(stride, total) != 1:
        stride += 1
    return flat[::stride]
