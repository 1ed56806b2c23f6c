import numpy as np
import pytest
import torch

from graphcheck.options import PRECISIONS
from graphcheck.precision import BF16, FP16, FP32, INT8, POLICIES, Tolerance, coarsest, of_dtype
from graphcheck.tensors.metrics import difference

TF32 = POLICIES["tf32"]
X = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


def as_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def as_int8(x):
    step = (x.max() - x.min()) / 255
    return (x / step).round() * step


REAL = {"tf32": as_tf32, "fp16": torch.Tensor.half, "bf16": torch.Tensor.bfloat16, "int8": as_int8}


def error(policy, expected, actual):
    expected, actual = expected.numpy(), actual.float().numpy()
    return policy.error(expected, actual, difference(expected, actual))


def test_each_option_has_a_policy_and_the_coarsest_wins():
    assert ("auto", *POLICIES) == PRECISIONS
    assert [coarsest(), coarsest(FP16, TF32), coarsest(INT8, BF16, FP32)] == [FP32, FP16, INT8]
    assert [of_dtype(each) for each in (torch.bfloat16, np.dtype("float16"), torch.int8)] == [
        BF16,
        FP16,
        FP32,
    ]


@pytest.mark.parametrize("name", REAL)
def test_real_rounding_is_within_the_floor_and_ten_times_that_is_not(name):
    policy, rounded = POLICIES[name], REAL[name](X).float()
    assert 0 < error(policy, X, rounded) <= policy.floor(1, 1) < error(policy, X, X + 10 * (rounded - X))


@pytest.mark.parametrize("name", REAL)
def test_the_replay_loses_about_what_the_real_arithmetic_does(name):
    replayed = POLICIES[name].round(X, lambda: torch.randn_like(X).sign())
    ratio = (replayed - X).norm() / (REAL[name](X).float() - X).norm()
    assert 0.7 < ratio < 1.4


def test_only_fp16_underflows():
    tiny = torch.full((4,), 1e-9)
    kept = [bool(policy.round(tiny, lambda: 1).all()) for policy in (TF32, FP16, BF16)]
    assert kept == [True, False, True]


def test_int8_leaves_a_bias_and_a_mask_alone():
    masked = torch.tensor([0.3, -0.71, torch.finfo(torch.float32).min])
    assert torch.equal(INT8.round(X[0], None, weight=True), X[0])
    assert torch.allclose(INT8.round(masked, None), masked, atol=0.01)


def test_one_wrong_channel_of_a_thousand_shows_in_int8():
    logits = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    wrong = as_int8(logits)
    wrong[:, 417] *= -1
    limit = INT8.limit(INT8.floor(1, 1), INT8.noise(logits.numpy(), as_int8(logits).numpy()))
    assert error(INT8, logits, as_int8(logits)) < limit < error(INT8, logits, wrong)


def test_no_noise_lets_a_halved_scale_pass():
    assert INT8.limit(INT8.floor(1, 1), 10.0) < error(INT8, X, X / 2)


def test_a_rough_provider_gets_wider_limits():
    assert FP16.floor(1, 64, rough=True) > FP16.floor(1, 64) > FP16.floor(1, 1) > FP32.floor(1, 64) == 0


def test_the_budget_is_the_users_or_else_the_policys():
    assert Tolerance().budget is None
    assert Tolerance(TF32, INT8).budget == INT8.budget
    assert Tolerance(FP16, max_error=0.5).budget == 0.5
    assert Tolerance(FP16, rtol=0.1).budget is None
