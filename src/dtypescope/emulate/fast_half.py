"""Half-precision matrix products at fp32 speed.

Most CPUs have no half-precision arithmetic, and PyTorch's fallback is many times slower than fp32. A GPU accumulates
in fp32 and rounds once; so do these kernels. They sit below the dispatch modes, so a recorder sees only the half op.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dtypescope.emulate import torch_internals as internals
from dtypescope.emulate.patches import Patches, Shared
from dtypescope.emulate.torch_internals import Kernel

_HALF = (torch.float16, torch.bfloat16)
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@contextmanager
def fast_half() -> Iterator[None]:
    """Computes the CPU's half-precision products in fp32, process-wide. The last bit may differ from PyTorch's."""
    with _KERNELS.held():
        yield


def _install(patches: Patches) -> None:
    internals.self_check()
    kernels = dict.fromkeys(["mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"], _in_fp32())
    # The log-sum-exp that attention keeps for backward is fp32 in any case.
    kernels[_ATTENTION] = _in_fp32(fp32_output=1)
    kernels[f"{_ATTENTION}_backward"] = _in_fp32(fp32_input=5)
    internals.wrap_cpu_kernels(patches, {internals.aten(name): kernel for name, kernel in kernels.items()})


def _in_fp32(fp32_input: int | None = None, fp32_output: int | None = None) -> Kernel:
    def kernel(native: Kernel, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in _HALF or any(
            isinstance(value, torch.Tensor) and value.dtype != dtype and place != fp32_input
            for place, value in enumerate(args)
        ):
            return native(*args, **kwargs)  # mixed dtypes raise PyTorch's own error
        result = native(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(
            part if part is None or place == fp32_output else part.to(dtype) for place, part in enumerate(result)
        )

    return kernel


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALF else value


_KERNELS = Shared(_install)
