"""The emulation against the two oracles that need no GPU: PyTorch's own test lists, and fake CUDA tensors."""

import contextlib
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.autocast_test_lists import AutocastCPUTestLists, AutocastTestLists
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulate.helpers import on_card

pytestmark = pytest.mark.filterwarnings("ignore")
HALVES = [torch.float16, torch.bfloat16]
HOMES = {"torch": torch, "nn": torch._C._nn, "linalg": torch._C._linalg, "methods": torch.Tensor}

# One C++ kernel serves every device, and calls ops that autocast reaches. Fake tensors skip that kernel.
FAKE_TENSORS_CANT_TELL = {"ldexp", "mvlgamma", "pinverse", "linalg.pinv", "torch.ops.aten._safe_softmax.default"}
FAKE_TENSORS_CANT_TELL |= {"_softmax_backward_data"}  # its sample names fp32 in an argument, whatever its tensors are
NO_HALF_KERNEL_ON_A_CPU = ("fft.", "matrix_exp", "nn.functional.rrelu", "svd_lowrank", "pca_lowrank")


def listed_calls(lists):
    """(list's name, op's name, function, args, kwargs, declared dtype) for each entry that a CPU can run."""
    for group, entries in vars(lists).items():
        home = HOMES.get(group.partition("_")[0])
        for name, args, *rest in entries if home else ():
            if name.startswith("cudnn") or name == "equal":
                continue
            if name == "einsum":  # PyTorch's own entry has operands that don't fit its equation
                args, rest = ("ij,jk->ik", *rest[0]), []
            kwargs = next((item for item in rest if isinstance(item, dict)), {})
            declared = next((item for item in reversed(rest) if isinstance(item, torch.dtype)), None)
            yield group, name, getattr(home, name), args, kwargs, declared


def dtypes(result):
    return [leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def as_dtype(values, old, new):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype in old else tensor, values)


@contextlib.contextmanager
def cuda_autocast(half):
    """`torch.autocast` would switch itself off without a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", half)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def on_fake_cuda(function, args, kwargs, half):
    """Output dtypes, or None where fake tensors can't tell. Autograd on a fake CUDA tensor would abort the process."""

    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    try:
        with torch.no_grad(), FakeTensorMode(allow_fallback_kernels=False):
            args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
            with cuda_autocast(half):
                return dtypes(function(*args, **kwargs))
    except Exception:
        return None


def compare_with_fake_cuda(calls, half):
    """The names compared, those that differ, and those that only the CPU refused."""
    expected = [on_fake_cuda(function, args, kwargs, half) for _, function, args, kwargs in calls]
    compared, different, refused = set(), {}, {}
    with on_card(), torch.no_grad():
        for (name, function, args, kwargs), on_cuda in zip(calls, expected, strict=True):
            if on_cuda is None:
                continue
            try:
                with torch.autocast("cuda", dtype=half):
                    emulated = dtypes(function(*args, **kwargs))
            except RuntimeError as error:
                refused[name] = str(error)
                continue
            compared.add(name)
            if emulated != on_cuda:
                different[name] = (emulated, on_cuda)
    return compared, different, refused


@pytest.mark.parametrize("half", HALVES)
def test_agrees_with_pytorchs_cuda_test_lists(half):
    wrong, count = {}, 0
    with on_card():
        for group, name, function, args, kwargs, declared in listed_calls(AutocastTestLists("cpu")):
            expected = half if group.endswith("fp16") else declared or torch.float32
            with torch.autocast("cuda", dtype=half):
                found = set(dtypes(function(*as_dtype(args, HALVES, half), **kwargs)))
            count += 1
            if found != {expected}:
                wrong[name] = found
    assert count > 100
    assert wrong == {}


def test_binary_cross_entropy_is_banned_in_cudas_own_words():
    probabilities = torch.rand(3)
    with on_card(), torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        torch.nn.functional.binary_cross_entropy(probabilities, probabilities)


@pytest.mark.parametrize("half", HALVES)
def test_agrees_with_fake_cuda_on_both_devices_lists(half):
    calls = [
        (name, function, as_dtype(args, HALVES, half), kwargs)
        for lists in (AutocastTestLists("cpu"), AutocastCPUTestLists("cpu"))
        for _, name, function, args, kwargs, _ in listed_calls(lists)
    ]
    compared, different, refused = compare_with_fake_cuda(calls, half)
    assert len(compared) > 80
    assert (different, refused) == ({}, {})


@pytest.mark.slow
def test_agrees_with_fake_cuda_on_pytorchs_whole_operator_database():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    calls = []
    for info in op_db:
        if not info.supports_dtype(torch.float32, "cpu") or "scaled_mm" in info.name:
            continue
        # `sample_inputs` walks the whole stack for each op, which takes minutes.
        samples = (one for one in info.sample_inputs_func(info, "cpu", torch.float32, False) if one.input is not None)
        for sample in [next(samples, None)]:
            inputs = sample and ((sample.input, *sample.args), sample.kwargs)
            tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
            if not tensors or any(tensor.layout != torch.strided for tensor in tensors):
                continue
            for dtype in (torch.float32, torch.float16):
                name = f"{info.name}.{info.variant_test_name} {dtype}"
                calls.append((name, info.op, *as_dtype(inputs, [torch.float32], dtype)))
    compared, different, refused = compare_with_fake_cuda(calls, torch.float16)
    assert len(compared) > 900
    for name in [name for name in different if "batch_norm" in name]:  # only a CUDA build of torch can compare these
        emulated, on_cuda = different.pop(name)
        emulated[1:3] = [torch.float32] * 2  # a documented gap: the mean and variance that it saves for backward
        assert emulated == on_cuda
    assert {name.split()[0].rpartition(".")[0] for name in different} <= FAKE_TENSORS_CANT_TELL
    on_cuda = {f"{info.name}.{info.variant_test_name} {dtype}" for info in op_db for dtype in info.dtypesIfCUDA}
    assert [name for name in refused.keys() & on_cuda if not name.startswith(NO_HALF_KERNEL_ON_A_CPU)] == []
