import itertools

import pytest
import torch
import torch.nn.functional as F
from aten_calls import TableHits

from ddpkit import ops

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
SHAPES = {
    "linear": [(2, 3, 1), (2, 3, 23)],
    "bilinear": [(2, 2, 1, 6), (1, 3, 37, 9)],
    "bicubic": [(2, 2, 2, 6), (1, 3, 37, 9)],
    "trilinear": [(1, 2, 3, 11, 5)],
    "area": [(2, 3, 23), (1, 3, 37, 9), (1, 2, 3, 11, 5)],
    "nearest": [(1, 3, 7, 9)],
    "nearest-exact": [(1, 3, 7, 9)],
}
CALLS = {
    "bilinear": ("interpolate", (2, 3, 9, 7), {"size": (40, 5), "mode": "bilinear"}),
    "bicubic": ("interpolate", (2, 3, 9, 7), {"scale_factor": 3.3, "mode": "bicubic"}),
    "antialias": ("interpolate", (2, 3, 19, 7), {"size": 6, "mode": "bicubic", "antialias": True}),
    "linear": ("interpolate", (2, 3, 9), {"size": 50, "mode": "linear"}),
    "trilinear": ("interpolate", (1, 2, 3, 4, 5), {"size": 9, "mode": "trilinear"}),
    "pool": ("adaptive_avg_pool2d", (2, 3, 9, 7), {"output_size": (4, 16)}),
    "reflect1d": ("pad", (2, 3, 9), {"pad": (8, 8), "mode": "reflect"}),
    "reflect3d": ("pad", (1, 2, 3, 4, 5), {"pad": (2,) * 6, "mode": "reflect"}),
}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def value_and_gradient(function, x, **options):
    x = x.detach().requires_grad_()
    y = function(x, **options)
    return y, torch.autograd.grad(y, x, randn(*y.shape).to(y))[0]


def agree(name, x, **options):
    ours = value_and_gradient(getattr(ops, name), x, **options)
    theirs = value_and_gradient(getattr(F, name), x, **options)
    torch.testing.assert_close(
        ours, theirs, rtol=1e-10, atol=1e-10, equal_nan=True, msg=lambda m: f"{options} {m}"
    )


@pytest.mark.parametrize("mode", SHAPES)
def test_interpolate(mode):
    smooth = "linear" in mode or mode == "bicubic"
    for shape, corners, antialias in itertools.product(
        SHAPES[mode], [None, True] if smooth else [None], [False, True] if mode.startswith("bi") else [False]
    ):
        dims = len(shape) - 2
        sizes = [{"size": size} for size in (1, 2, 5, 16, shape[2:], (50, 3, 4)[:dims])]
        factors = [2, 1.7, (3.0, 0.6, 1.3)[:dims], *([0.37] if min(shape[2:]) > 2 else [])]
        scales = [{"scale_factor": f, "recompute_scale_factor": r} for f in factors for r in (None, True)]
        for options in sizes + scales:
            agree(
                "interpolate", randn(*shape), mode=mode, align_corners=corners, antialias=antialias, **options
            )


@pytest.mark.parametrize("shape", [(2, 3, 13, 7), (3, 1, 40), (0, 3, 4, 4)])
@pytest.mark.parametrize("size", [1, 3, (5, 7), (None, 2), (30, 9)])
def test_adaptive_avg_pool2d(shape, size):
    agree("adaptive_avg_pool2d", randn(*shape), output_size=size)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "constant"])
@pytest.mark.parametrize("pad", [(4, 4), (0, 2), (-1, 3), (1, 2, 3, 0), (2, -2, 1, 1), (1, 2, 3, 0, 2, 1)])
@pytest.mark.parametrize("batch", [(2,), (2, 3)])
def test_pad(mode, pad, batch):
    agree("pad", randn(*batch, *(3, 4, 5)[-len(pad) // 2 :]), pad=pad, mode=mode)


@pytest.mark.parametrize("shape", [(6, 4), (2, 4, 7), (2, 4, 5, 3), (2, 4, 2, 3, 2)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(shape, reduction):
    classes = randn(*shape).flip(0).argmax(1)
    for weight, smoothing in itertools.product([None, randn(4).abs()], [0.0, 0.2]):
        options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
        agree("cross_entropy", randn(*shape), target=randn(*shape).flip(0).softmax(1), **options)
        agree("cross_entropy", randn(*shape), target=classes, **options)
        agree("cross_entropy", randn(*shape), target=classes, ignore_index=2, **options)
        agree("cross_entropy", randn(*shape), target=classes * 0 + 255, ignore_index=255, **options)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("call", ["bilinear", "bicubic", "linear", "trilinear", "pool", "reflect1d"])
def test_dtypes(call, dtype):
    name, shape, options = CALLS[call]
    x = randn(*shape).to(dtype)
    exact = value_and_gradient(getattr(F, name), x.double(), **options)
    for ours, theirs in zip(value_and_gradient(getattr(ops, name), x, **options), exact):
        assert ours.dtype == dtype
        assert (ours - theirs).abs().max() <= TOLERANCE[dtype] * theirs.abs().max()


@pytest.mark.parametrize("call", CALLS)
def test_no_op_of_the_table_runs_to_the_second_derivative(call):
    name, shape, options = CALLS[call]

    def penalty(module):
        x = randn(*shape).requires_grad_()
        with TableHits() as hits:
            (grad,) = torch.autograd.grad(
                getattr(module, name)(x, **options).sin().sum(), x, create_graph=True
            )
            grad.square().sum().backward()
        return hits.keys, x.grad

    (our_hits, ours), (their_hits, theirs) = penalty(ops), penalty(F)
    assert their_hits and not our_hits
    torch.testing.assert_close(ours, theirs)


def test_cross_entropy_runs_no_op_of_the_table():
    options = {"target": randn(2, 4, 5, 3).argmin(1), "weight": randn(4).abs(), "label_smoothing": 0.1}
    for function, expected in ((F.cross_entropy, {"nll_loss2d"}), (ops.cross_entropy, set())):
        with TableHits() as hits:
            value_and_gradient(function, randn(2, 4, 5, 3), **options)
        assert hits.keys == expected


def test_an_infinite_gradient_stays_where_it_belongs():
    x = torch.zeros(1, 1, 6, requires_grad=True)
    grad = torch.zeros(1, 1, 10).index_fill(2, torch.tensor(0), torch.inf)
    ops.pad(x, (2, 2), "reflect").backward(grad)
    assert x.grad.flatten().tolist() == [0, 0, torch.inf, 0, 0, 0]


def test_a_long_signal_needs_no_square_matrix():
    agree("interpolate", randn(1, 1, 200_000), scale_factor=2, mode="linear")


def test_the_result_can_be_changed_in_place():
    x = randn(1, 2, 4, 4).requires_grad_()
    for y in (
        ops.adaptive_avg_pool2d(x, 1),
        ops.interpolate(x, 4, mode="bilinear"),
        ops.interpolate(x[0], 3, mode="area"),
    ):
        y.relu_().sum().backward()
    assert x.grad.any()


def test_compiled_code_keeps_our_backward():
    def resize(x):
        return ops.interpolate(x.sin(), 9, mode="bicubic").cos()

    compiled = value_and_gradient(torch.compile(resize, backend="aot_eager"), randn(1, 2, 4, 4))
    assert all(map(torch.equal, compiled, value_and_gradient(resize, randn(1, 2, 4, 4))))


def test_unsupported_options_raise():
    x = randn(2, 3, 4, 4).requires_grad_()
    with pytest.raises(NotImplementedError, match="lanczos"):
        ops.interpolate(x, 8, mode="lanczos", antialias=True)
    with pytest.raises(ValueError, match="only one of"):
        ops.interpolate(x, 8, 2.0, mode="bilinear")
    with pytest.raises(RuntimeError, match="Padding size"):
        ops.pad(x, (4, 4, 0, 0), "reflect")
    with pytest.raises(NotImplementedError, match="reduction"):
        ops.cross_entropy(x, x.argmax(1), size_average=False)
    with pytest.raises(ValueError, match="shape"):
        ops.cross_entropy(x, x.argmax(1).view(2, 2, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["default", "error"])
@pytest.mark.parametrize("call", [*CALLS, "loss"])
def test_a_gpu_repeats_and_agrees_with_the_cpu(call, flag):
    name, shape, options = CALLS.get(call, ("cross_entropy", (8, 4, 64, 64), {}))
    x = randn(*shape).float()

    def run(module, x):
        target = {"target": x.argmin(1)} if call == "loss" else {}
        return [t.cpu() for t in value_and_gradient(getattr(module, name), x, **options, **target)]

    torch.set_deterministic_debug_mode(flag)
    try:
        first, *others = [run(ops, x.cuda()) for _ in range(20)]
    finally:
        torch.set_deterministic_debug_mode("default")
    assert all(all(map(torch.equal, first, other)) for other in others)
    torch.testing.assert_close(first, run(F, x), rtol=1e-4, atol=1e-4)
