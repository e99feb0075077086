import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dtypescope import emulate
from tests.emulate.helpers import Watch

HALVES = [torch.float16, torch.bfloat16]
CALLS = {
    "mm": (torch.mm, [(3, 5), (5, 4)]),
    "addmm": (lambda *args: torch.addmm(*args, beta=0.5, alpha=2), [(4,), (3, 5), (5, 4)]),
    "bmm": (torch.bmm, [(2, 3, 5), (2, 5, 4)]),
    "baddbmm": (torch.baddbmm, [(2, 3, 4), (2, 3, 5), (2, 5, 4)]),
    "convolution": (F.conv2d, [(1, 2, 5, 5), (3, 2, 3, 3), (3,)]),
    "attention": (lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), [(1, 2, 6, 8)] * 3),
}


def with_gradients(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs, torch.ones_like(output))]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", CALLS)
def test_is_the_fp32_result_rounded_once(name, dtype):
    function, shapes = CALLS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    wide = with_gradients(function, [tensor.float() for tensor in inputs])
    with emulate.fast_half():
        output, *gradients = with_gradients(function, inputs)
    assert torch.equal(output, wide[0].to(dtype))
    for gradient, expected in zip(gradients, wide[1:], strict=True):
        torch.testing.assert_close(gradient, expected.to(dtype), atol=4 * torch.finfo(dtype).eps, rtol=0.02)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_goes_block_by_block(transposed):
    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (2, 1500)).half(), torch.randint(-2, 3, (1500, 1500)).half()
    weight = weight.t() if transposed else weight
    with emulate.fast_half():
        assert torch.equal(x @ weight, (x.float() @ weight.float()).half())


@given(st.lists(st.integers(-400, 400), min_size=8, max_size=8))
def test_overflows_where_pytorch_does(numbers):
    left, right = torch.tensor(numbers, dtype=torch.float16).view(2, 2, 2)
    native = left @ right
    with emulate.fast_half():
        assert torch.equal(left @ right, native)


@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "convolution"])
def test_mixed_dtypes_raise_pytorchs_own_error(name):
    function, (first, *rest) = CALLS[name]
    inputs = [torch.ones(first, dtype=torch.float16), *map(torch.ones, rest)]
    with pytest.raises(RuntimeError) as native:
        function(*inputs)
    with emulate.fast_half(), pytest.raises(RuntimeError) as fast:
        function(*inputs)
    assert str(fast.value) == str(native.value)


def test_a_recorder_sees_only_the_half_op():
    x = torch.ones(2, 2, dtype=torch.float16)
    with emulate.fast_half(), Watch() as watch:
        x @ x
    assert watch.ops == [("mm", torch.float16, torch.float16)]
