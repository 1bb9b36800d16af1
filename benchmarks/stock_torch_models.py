"""The models of `benchmarks/stock_models.py`, as a careful PyTorch user would write them.

Each trains as many weights as its twin in Keras. None computes a metric.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.torch_models import TorchModel


class _Sum(nn.ModuleList):  # type: ignore[misc]
    """Adds up what its two branches make of one input."""

    def forward(self, x: Any) -> Any:
        return self[0](x) + self[1](x)


class _SelfAttention(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.combine = nn.Linear(width, width)

    def forward(self, x: Any) -> Any:
        parts = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*parts.unbind())
        return self.combine(attended.transpose(1, 2).flatten(2))


def _adam(parameters: Any) -> Any:
    return torch.optim.Adam(parameters, fused=True)


def _normalized(inputs: int, outputs: int, size: int, stride: int = 1, **more: Any) -> list[Any]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, **more), nn.BatchNorm2d(outputs)]


def _photo_classifier(stack: list[Any], width: int, optimizer: Callable[[Any], Any]) -> TorchModel:
    net = nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
    net.to(memory_format=torch.channels_last)
    return TorchModel(
        optimizer(net.parameters()),
        lambda x, y: functional.cross_entropy(net(x.permute(0, 3, 1, 2)), y),
    )


def resnet50() -> TorchModel:
    """As in Keras, a block's first convolution takes its stride."""
    stack = [*_normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            stride = 1 if block else first_stride
            path = [*_normalized(channels, width, 1, stride), nn.ReLU(inplace=True)]
            path += [*_normalized(width, width, 3), nn.ReLU(inplace=True)]
            path += _normalized(width, 4 * width, 1)
            shortcut = [] if block else _normalized(channels, 4 * width, 1, stride)
            stack += [_Sum([nn.Sequential(*path), nn.Sequential(*shortcut)]), nn.ReLU(inplace=True)]
            channels = 4 * width
    return _photo_classifier(
        stack, channels, lambda weights: torch.optim.SGD(weights, 0.01, 0.9, fused=True)
    )


def mobilenet_v2() -> TorchModel:
    def clipped(*shape: int, groups: int = 1) -> list[Any]:
        return [*_normalized(*shape, groups=groups, bias=False), nn.ReLU6(inplace=True)]

    stack = clipped(3, 32, 3, 2)
    channels = 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for width, blocks, first_stride in stages:
        for block in range(blocks):
            inner = channels if width == 16 else 6 * channels
            path = clipped(channels, inner, 1) if inner != channels else []
            path += clipped(inner, inner, 3, 1 if block else first_stride, groups=inner)
            path += _normalized(inner, width, 1, bias=False)
            stack += [_Sum([nn.Sequential(*path), nn.Identity()])] if block else path
            channels = width
    return _photo_classifier([*stack, *clipped(channels, 1280, 1)], 1280, _adam)


def transformer() -> TorchModel:
    stack = [nn.Embedding(20_000, 128)]
    for _ in range(2):
        feed = [nn.Linear(128, 512), nn.ReLU(inplace=True), nn.Linear(512, 128)]
        for path in ([_SelfAttention(128, heads=4)], feed):
            stack.append(_Sum([nn.Sequential(*path, nn.Dropout(0.1)), nn.Identity()]))
            stack.append(nn.LayerNorm(128, eps=1e-3))
    encoder, topic = nn.Sequential(*stack), nn.Linear(128, 4)
    return TorchModel(
        _adam([*encoder.parameters(), *topic.parameters()]),
        lambda x, y: functional.cross_entropy(topic(encoder(x).mean(1)), y),
    )


def wide_mlp() -> TorchModel:
    stack = []
    for inputs in (784, 2048, 2048):
        stack += [nn.Linear(inputs, 2048), nn.ReLU(inplace=True)]
    net = nn.Sequential(*stack, nn.Linear(2048, 10))
    return TorchModel(_adam(net.parameters()), lambda x, y: functional.cross_entropy(net(x), y))


def lstm_language_model() -> TorchModel:
    table, words = nn.Embedding(10_000, 256), nn.Linear(512, 10_000)
    lstm = nn.LSTM(256, 512, num_layers=2, batch_first=True)
    for name, weight in lstm.named_parameters():
        weight.requires_grad_("bias_hh" not in name)  # Keras has one bias for each gate.
    weights = nn.ModuleList([table, lstm, words]).parameters()

    def loss(x: Any, y: Any) -> Any:
        return functional.cross_entropy(words(lstm(table(x))[0]).flatten(0, 1), y.flatten())

    return TorchModel(_adam([weight for weight in weights if weight.requires_grad]), loss)


STOCK_MODELS = {
    make.__name__: make
    for make in (resnet50, mobilenet_v2, transformer, wide_mlp, lstm_language_model)
}
