"""Each operation on an encrypted tensor against the same operation in torch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pcmm_torch as pcmm

KEY = pcmm.SecretKey.generate()
encrypt = KEY.public_key.encrypt

X = torch.arange(120).reshape(2, 3, 4, 5) * 37 % 19 - 9
W = torch.tensor([[1, -2, 3, 0], [4, 4, -1, 2]])

MOVES = {
    "index": lambda x: x[1, :, None, 1:, ::2],
    "one value": lambda x: x[0, 1, 2, -1],
    "prefix": lambda x: x[0],
    "fancy index": lambda x: x[[1, 1, 0], ..., torch.tensor([4, 0, 2])],
    "mask": lambda x: x[X > 0],
    "empty slice": lambda x: x[:0].flatten(1),
    "reshape": lambda x: torch.reshape(x.view(6, -1).reshape((4, 30)), (-1,)),
    "flatten": lambda x: nn.Unflatten(1, (5, 12))(nn.Flatten()(x)),
    "permute": lambda x: torch.permute(x.permute(3, 0, 2, 1), (1, 0, 3, 2)).contiguous(),
    "transpose": lambda x: x.transpose(0, 2)[0, 0].T.mT.t(),
    "squeeze": lambda x: x[:1].squeeze(0).unsqueeze(-1).expand(3, 4, 5, 2).flip(0),
    "split": lambda x: torch.stack([*x.chunk(2, 2), *torch.split(x, 2, dim=2)], dim=-1),
    "cat": lambda x: torch.cat([x, x[:, :1], x[:, :0]], 1),
    "iterate": lambda x: torch.stack(list(x)[::-1]),
    "zero padding": lambda x: F.pad(x, (1, 2, -1, 1)),
    "reflect": lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
    "replicate": lambda x: nn.ReplicationPad2d(2)(x),
    "circular": lambda x: F.pad(x, (1, 1, 2, 0), mode="circular"),
    "dropout": lambda x: nn.Dropout().eval()(x),
}

INTEGER_OPERATIONS = {
    "sum": lambda x: x.sum(),
    "sum of axes": lambda x: torch.sum(x, (0, -1)) + x.sum(dim=3, keepdim=True)[0, ..., 0],
    "sum of nothing": lambda x: x[:0].sum(0),
    "sum of one value": lambda x: x[0, 0, 0, 0].sum(),
    "sum of a list": lambda x: sum([x, x, -x, x[0]]),
    "cancelling": lambda x: x - x,
    "broadcast": lambda x: x[:, :1] - x[0, :, :, :1],
    "plain": lambda x: 3 - (X + x) - torch.arange(5) + 1,
    "plain on the left": lambda x: X - x[0, 0],
    "alpha": lambda x: torch.sub(x, x[0], alpha=3),
    "integer factors": lambda x: -2 * x * torch.arange(-2, 3),
    "zero factor": lambda x: x * 0,
    "padding value": lambda x: nn.ConstantPad2d(1, 4.0)(x),
    "w @ x": lambda x: W @ x,
    "x @ w": lambda x: x.mT @ W.T,
    "vector @ x": lambda x: W[0] @ x,
    "x @ vector": lambda x: x.mT @ W[0],
    "dot": lambda x: x[0, 0, :, 0] @ W[1],
    "w @ vector": lambda x: torch.matmul(W, x[0, 0, :, 0]),
    "vector @ w": lambda x: x[0, 0, :, 0] @ W.T,
    "batched w @ x": lambda x: torch.stack([W, -W, 2 * W]) @ x[:, :1],
    "x @ batched w": lambda x: x[0, 0, :, 0] @ torch.stack([W.T, -W.T]),
    "linear": lambda x: F.linear(x.mT, W, torch.tensor([5, -5])),
}

FLOAT_OPERATIONS = {
    "mean": lambda x: x.mean(),
    "mean of axes": lambda x: torch.mean(x, dim=(1, 2), keepdim=True),
    "float factors": lambda x: -0.3 * x * torch.tensor([1.5, 0.0, -2.0, 1e-3, 7.0]),
    "zero float": lambda x: x * 0.0 + x * 0.123,
    "division": lambda x: x / -7 / torch.arange(1, 6),
    "whole ratio": lambda x: x * 0.5 + x / 3 - x,
    "whole ratios by feature": lambda x: (x / torch.arange(1, 6)).sum(-1),
    "unequal cat": lambda x: torch.cat([x * 0.123, x]),
    "scales on other axes": lambda x: (x * torch.tensor([0.1, 0.377, 1.9, 3.3, 7.7])).mean(2),
    "pooling": lambda x: nn.AvgPool2d(2)(x),
    "pooling of unequal windows": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "pooling with a divisor": lambda x: F.avg_pool3d(x, (1, 2, 2), divisor_override=-3),
    "pooling no batch": lambda x: F.avg_pool2d(x[:0], 2),
    "adaptive pooling": lambda x: nn.AdaptiveAvgPool2d((3, None))(x),
    "adaptive pooling in 1-D": lambda x: F.adaptive_avg_pool1d(x[0], 7),
    "adaptive pooling in 3-D": lambda x: F.adaptive_avg_pool3d(x, 2),
}


@pytest.mark.parametrize("name", MOVES | INTEGER_OPERATIONS)
def test_integer_operations_are_exact(name):
    operation = (MOVES | INTEGER_OPERATIONS)[name]
    result = operation(encrypt(X, max_abs=9))
    torch.testing.assert_close(KEY.decrypt(result), operation(X), rtol=0, atol=0)


@pytest.mark.parametrize("name", MOVES)
def test_scales_move_with_their_values(name):
    enc = encrypt(X.float(), max_abs=9 + torch.rand(3, 1, 5), bits=8)
    assert torch.equal(KEY.decrypt(MOVES[name](enc)), MOVES[name](KEY.decrypt(enc)))


@pytest.mark.parametrize("name", FLOAT_OPERATIONS)
def test_float_operations_add_no_error(name):
    operation = FLOAT_OPERATIONS[name]
    torch.testing.assert_close(KEY.decrypt(operation(encrypt(X, max_abs=9))), operation(X.float()))


@given(data=st.data(), dims=st.integers(1, 3), ceil_mode=st.booleans(), count_pad=st.booleans())
def test_average_pooling_matches_torch(data, dims, ceil_mode, count_pad):
    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    kernel = each_axis(1, 4)
    padding = [min(p, k // 2) for p, k in zip(each_axis(0, 2), kernel, strict=True)]
    pool = getattr(nn, f"AvgPool{dims}d")(kernel, each_axis(1, 3), padding, ceil_mode, count_pad)
    x = torch.randint(-9, 10, (2, *each_axis(4, 7)))
    torch.testing.assert_close(KEY.decrypt(pool(encrypt(x, max_abs=9))), pool(x.float()))


def test_pooling_and_padding_keep_the_scale_compact():
    assert isinstance(F.adaptive_avg_pool2d(encrypt(X, max_abs=9), 3).scale, float)
    enc = encrypt(X.float(), max_abs=torch.tensor([9.0, 10.7, 33.1]).reshape(3, 1, 1))
    assert torch.equal(F.pad(enc, (1, 1, 1, 1)).scale, enc.scale)


def test_numpy_and_sparse_operands_work_on_either_side():
    x = X[0, 0]
    enc = encrypt(x, max_abs=9)
    assert torch.equal(KEY.decrypt(W.numpy() @ enc), W @ x)
    assert torch.equal(KEY.decrypt(W.to_sparse() @ enc), W @ x)
    assert torch.equal(KEY.decrypt(enc.T @ W.T.to_sparse()), x.T @ W.T)
    assert torch.equal(KEY.decrypt(x.numpy() - np.int8(-128) * enc), 129 * x)


def test_a_plain_operand_is_rounded_to_the_scale():
    enc = encrypt([0.0, 1.0], max_abs=1.0, bits=4) + 0.3
    assert enc.bound == 7 + 2
    torch.testing.assert_close(KEY.decrypt(enc), torch.tensor([2 / 7, 9 / 7]))


FRACTIONS = {
    "half": lambda x: x + 0.5,
    "on the left": lambda x: 0.25 - x,
    "twice": lambda x: (x + 0.5) - 0.125,
    "decimals": lambda x: x + torch.tensor([0.1, 0.37, -0.001]),
    "irrational": lambda x: x + torch.tensor([2.0, 3, 5]).sqrt(),
    "tiny": lambda x: x + 1e-5,
    "after dividing": lambda x: x / 2 + 0.1,
    "whole after scaling": lambda x: x * 10.0 + 3,
    "after a mean": lambda x: x.sum() / 3 + 0.5,
    "after joining": lambda x: torch.cat([x, x + x]) + 0.5,
    "padding": lambda x: F.pad(x, (1, 1), value=0.5),
    "bias": lambda x: F.linear(x, torch.tensor([[1, 2, 3]])) + torch.tensor([0.3]),
}


@pytest.mark.parametrize("operation", FRACTIONS.values(), ids=FRACTIONS)
def test_a_fraction_added_to_integers_is_kept(operation):
    x = torch.tensor([1, 2, -7])
    expected = operation(x.float() if operation is FRACTIONS["padding"] else x)
    got = KEY.decrypt(operation(encrypt(x, max_abs=10)))
    torch.testing.assert_close(got, expected, rtol=2e-6, atol=0)


def test_a_fraction_is_kept_after_a_journey_and_in_a_bias():
    halves = pcmm.EncryptedTensor.from_bytes((encrypt([1, 2], max_abs=10) / 2).to_bytes())
    assert KEY.decrypt(halves + 0.25).tolist() == [0.75, 1.25]
    enc = encrypt([1, 2], max_abs=10)
    assert KEY.decrypt(F.linear(enc, torch.tensor([[1, 1]]), torch.tensor([0.5]))).item() == 3.5


def test_a_fraction_that_there_is_no_room_for_is_refused():
    with pytest.raises(pcmm.RangeError, match="adding a fraction"):
        encrypt([1], max_abs=2**39) + 0.1


def test_the_dtype_is_the_widest_that_took_part():
    kinds = {torch.int64: 1, torch.float32: torch.ones(1), torch.float64: np.ones(1)}
    for (a, x), (b, y) in itertools.product(kinds.items(), repeat=2):
        left, right = encrypt(x, max_abs=1, bits=2), encrypt(y, max_abs=1, bits=2)
        assert KEY.decrypt(left + right).dtype == (left * y).dtype == torch.promote_types(a, b)


def test_scales_that_cannot_be_aligned_are_refused_with_the_remedy():
    a, b = encrypt([1.0], max_abs=1.0), encrypt([1.0], max_abs=1.2345)
    with pytest.raises(pcmm.UnsupportedError, match="same max_abs and bits"):
        a + b
    with pytest.raises(pcmm.UnsupportedError, match="same max_abs and bits"):
        a + a * (1 + 1e-9)
    with pytest.raises(pcmm.UnsupportedError, match=r"input_scale=enc\.scale"):
        torch.cat([a, b]).sum()


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + x,
        lambda x: x + 1,
        lambda x: x - torch.tensor(-(2**63)),
        lambda x: x * 0.5 + 1e308,
        lambda x: x * 2,
        lambda x: (x * 0) * 2**70,
        lambda x: x.sum(),
        lambda x: torch.tensor([[1, -1]]) @ x,
        lambda x: F.avg_pool1d(x[None], 2),
        lambda x: x * 1e-200 * 1e-200,
        lambda x: x * float("nan"),
    ],
)
def test_a_result_that_could_not_be_decrypted_is_refused(operation):
    with pytest.raises(pcmm.RangeError):
        operation(encrypt([0, 0], max_abs=2**40))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (torch.relu, "relu.*Decrypt first.*convert"),
        (nn.MaxPool2d(2), "max_pool2d"),
        (nn.Dropout(), "training mode"),
        (nn.Linear(5, 2), "EncryptedLinear.from_float"),
        (nn.Conv2d(3, 1, 1), "EncryptedConv.from_float"),
        (lambda x: W.float() @ x, "EncryptedLinear.from_float"),
        (lambda x: x.exp(), "exp"),
        (lambda x: x.add_(1), "add_"),
        (lambda x: x * x, "two encrypted"),
        (lambda x: x @ x.mT, "two encrypted"),
        (lambda x: 1 / x, "div by an encrypted"),
        (lambda x: x // 2, "floor_divide"),
        (lambda x: x**2, "pow"),
        (lambda x: x == x, "=="),
        (lambda x: x > 0, "comparison"),
        (lambda x: x[x], "encrypted index"),
        (lambda x: torch.add(x, 1, out=X.clone()), "out="),
        (bool, "bool"),
        (np.asarray, "numpy"),
    ],
)
def test_any_other_operation_is_named_and_refused(operation, message):
    with pytest.raises(pcmm.UnsupportedError, match=message):
        operation(encrypt(X, max_abs=9))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.reshape(7),
        lambda x: x + x[..., :2],
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([x, x[0]]),
        lambda x: x @ W,
        lambda x: F.avg_pool2d(x, 9),
        lambda x: F.pad(x, (9, 9, 0, 0), "reflect"),
        lambda x: x[:0].mean(0),
    ],
)
def test_a_wrong_shape_is_a_value_error(operation):
    with pytest.raises(ValueError, match=r"shape|size|dimension"):
        operation(encrypt(X, max_abs=9))


def test_tensors_under_different_keys_or_none_do_not_mix():
    ours, theirs = (
        encrypt([1], max_abs=1),
        pcmm.SecretKey.generate().public_key.encrypt([1], max_abs=1),
    )
    for combine in (torch.add, lambda *parts: torch.stack(parts)):
        with pytest.raises(pcmm.KeyMismatchError):
            combine(ours, theirs)
    with pytest.raises(TypeError, match="takes an EncryptedTensor"):
        torch.cat([ours, torch.ones(1)])


def test_a_tensor_cannot_be_changed():
    enc = alias = encrypt([1.0, 2.0], max_abs=[1.0, 2.0])
    alias += 1
    enc.scale.zero_()
    with pytest.raises(AttributeError):
        enc.bound = 1
    with pytest.raises(pcmm.UnsupportedError):
        enc[0] = 0
    assert KEY.decrypt(enc).tolist() == [1.0, 2.0]
