"""One example for each row of the table of ops that vary on CUDA, and some innocent controls.

Each makes many threads add into few places, so that a race shows if there is one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Inputs:
    """The same inputs on every run, drawn without touching the global generators."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def ints(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def gradient(self, op: Callable[[Tensor], Tensor], *shape: int) -> Tensor:
        x = self.floats(*shape).requires_grad_()
        y = op(x)
        return torch.autograd.grad(y, x, self.floats(*y.shape))[0]


Example = Callable[[Inputs], Tensor]
_LINE, _IMAGE, _VOLUME = (4, 8, 61), (4, 8, 29, 29), (2, 4, 13, 13, 13)
_MANY = 100_000


def _backward(op: Callable[..., Tensor], shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Example:
    return lambda make: make.gradient(lambda x: op(x, *args, **kwargs), *shape)


def _scatter(reduce: str) -> Example:
    return lambda make: make.floats(64).scatter_reduce(
        0, make.ints(64, _MANY), 1 + make.floats(_MANY) / 100, reduce
    )


def _index_reduce(reduce: str) -> Example:
    return lambda make: make.floats(64).index_reduce(0, make.ints(64, _MANY), make.floats(_MANY), reduce)


def _grid_sample(align_corners: bool) -> Example:
    def example(make: Inputs) -> Tensor:
        grid = make.floats(4, 96, 96, 2).tanh()
        return make.gradient(lambda x: F.grid_sample(x, grid, align_corners=align_corners), *_IMAGE)

    return example


def _fractional_max_pool(make: Inputs) -> Tensor:
    windows = make.floats(4, 8, 2).sigmoid()  # or the op draws its own
    return make.gradient(lambda x: F.fractional_max_pool2d(x, 5, 20, _random_samples=windows), *_IMAGE)


def _max_unpool(make: Inputs) -> Tensor:
    values, indices = F.max_pool2d(make.floats(4, 8, 32, 32), 2, return_indices=True)
    return F.max_unpool2d(values, indices, (2, 2))


def _ctc(make: Inputs) -> Tensor:
    targets = 1 + make.ints(4, 16, 40)
    lengths = torch.full((16,), 200), torch.full((16,), 40)
    return make.gradient(lambda x: F.ctc_loss(x.log_softmax(2), targets, *lengths), 200, 16, 5)


EXAMPLES: dict[str, Example] = {
    "linear": _backward(F.interpolate, _LINE, 2000, mode="linear"),
    "bilinear": _backward(F.interpolate, _IMAGE, 128, mode="bilinear"),
    "trilinear": _backward(F.interpolate, _VOLUME, 40, mode="trilinear"),
    "bicubic": _backward(F.interpolate, _IMAGE, 128, mode="bicubic"),
    "antialias": _backward(F.interpolate, _IMAGE, 128, mode="bilinear", antialias=True),
    "convolution": lambda make: make.gradient(lambda w: F.conv2d(make.floats(32, 8, 48, 48), w), 8, 8, 3, 3),
    "conv_transpose": lambda make: F.conv_transpose2d(
        make.floats(*_IMAGE), make.floats(8, 8, 5, 5), stride=2
    ),
    "attention": lambda make: make.gradient(
        lambda x: F.scaled_dot_product_attention(x, x, x), 1, 2, 1024, 32
    ),
    "adaptive_avg_pool2d": _backward(F.adaptive_avg_pool2d, _IMAGE, 100),
    "adaptive_avg_pool3d": _backward(F.adaptive_avg_pool3d, _VOLUME, 30),
    "adaptive_max_pool2d": _backward(F.adaptive_max_pool2d, _IMAGE, 100),
    "adaptive_max_pool3d": _backward(F.adaptive_max_pool3d, _VOLUME, 30),
    "avg_pool3d": _backward(F.avg_pool3d, _VOLUME, 5, 2),
    "max_pool3d": _backward(F.max_pool3d, _VOLUME, 5, 1),
    "fractional_max_pool": _fractional_max_pool,
    "max_unpool": _max_unpool,
    "reflect_1d_3d": _backward(F.pad, _VOLUME, [12] * 6, "reflect"),
    "reflect_2d": _backward(F.pad, _IMAGE, [28] * 4, "reflect"),
    "replicate": _backward(F.pad, _IMAGE, [28] * 4, "replicate"),
    "grid_sample": _grid_sample(align_corners=False),
    "cudnn_grid_sample": _grid_sample(align_corners=True),
    "nll_loss2d": lambda make: F.cross_entropy(make.floats(16, 4, 128, 128), make.ints(4, 16, 128, 128)),
    "ctc": _ctc,
    "index_add": lambda make: make.gradient(lambda x: x.index_select(0, make.ints(64, _MANY)), 64),
    "scatter_add": lambda make: make.gradient(lambda x: x.gather(0, make.ints(64, _MANY)), 64),
    "scatter_sum": _scatter("sum"),
    "scatter_multiply": lambda make: make.floats(64).scatter(
        0, make.ints(64, _MANY), 1 + make.floats(_MANY) / 100, reduce="multiply"
    ),
    "scatter_prod": _scatter("prod"),
    "index_reduce": _index_reduce("mean"),
    "index_reduce_extreme": _index_reduce("amax"),
    "put_accumulate": lambda make: make.floats(64).put_(make.ints(64, _MANY), make.floats(_MANY), True),
    "put": lambda make: make.floats(64).put_(make.ints(64, 1), make.floats(1)),
    "embedding": lambda make: make.gradient(lambda w: F.embedding(make.ints(4, _MANY), w), 4, 8),
    "embedding_bag_max": lambda make: make.gradient(
        lambda w: F.embedding_bag(make.ints(16, 4096, 4), w, mode="max"), 16, 8
    ),
    "cumsum": lambda make: make.floats(20 * _MANY).cumsum(0),
    "bincount": lambda make: make.ints(64, _MANY).bincount(make.floats(_MANY)),
    "histc": lambda make: make.floats(_MANY).histc(16),
    "median": lambda make: make.floats(8, 101).median(1).values,
    "kthvalue": lambda make: make.floats(8, 101).kthvalue(3).values,
}

CONTROLS: dict[str, Example] = {
    "F.interpolate (nearest) backward": _backward(F.interpolate, _IMAGE, 128),
    "F.avg_pool2d backward": _backward(F.avg_pool2d, _IMAGE, 5, 1),
    "F.max_pool2d backward": _backward(F.max_pool2d, _IMAGE, 5, 1),
    "adaptive average pooling to 1 x 1, backward": _backward(F.adaptive_avg_pool2d, _IMAGE, 1),
    "F.cross_entropy on rows": lambda make: F.cross_entropy(make.floats(_MANY, 4), make.ints(4, _MANY)),
    "index_add of integers": lambda make: make.ints(9, 64).index_add(
        0, make.ints(64, _MANY), make.ints(9, _MANY)
    ),
    "gather of one class for each sample, backward": lambda make: make.gradient(
        lambda x: x.gather(1, make.ints(4, _MANY, 1)), _MANY, 4
    ),
    "cumsum along rows": lambda make: make.floats(64, 4096).cumsum(1),
}
