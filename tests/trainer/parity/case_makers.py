"""What a case of the parity tests is, and short ways to write one."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field


class _Later:
    """A part of Keras, imported on first use: listing the cases must not take ten seconds."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)


keras = _Later("keras")
L = _Later("keras.layers")
losses = _Later("keras.losses")
optimizers = _Later("keras.optimizers")


@dataclass(frozen=True)
class Case:
    build: Callable
    loss: object = "mse"  # A name, or a function that makes one; so too the others.
    optimizer: object = lambda: optimizers.SGD(0.2)
    metrics: object = ()
    padding: float | None = None  # Some steps of each input are filled with this.
    indices: int = 9  # Integer inputs are below this.
    open_size: int = 5  # For dimensions that the model leaves open.
    mixes_examples: bool = False
    options: dict = field(default_factory=dict)  # More for compile(), each like `loss`.
    # Makes the list of targets from the generator and the outputs' shapes, batch axis included.
    targets: Callable | None = None
    # One example's shape in each array of sample weights: one for all outputs, or one for each.
    sample_weights: tuple = ()
    tolerance: dict = field(default_factory=dict)  # Other values of rtol and atol.
    policy: str = "float32"
    backend: str = "tensorflow"


def stack(shape, layers, dtype="float32", **options):
    return Case(lambda: keras.Sequential([keras.Input(shape, dtype=dtype), *layers()]), **options)


def graph(shapes, wire, dtype="float32", **options):
    def build():
        inputs = [keras.Input(shape, dtype=dtype) for shape in shapes]
        return keras.Model(inputs if len(inputs) > 1 else inputs[0], wire(*inputs))

    return Case(build, **options)


def between(shape, layer, **options):
    """Between two trained layers, so that its gradient for its input counts too."""
    return stack(shape, lambda: [L.Dense(shape[-1]), layer(), L.Dense(2)], **options)


def masked(*layers, **options):
    """After a trained layer, on sequences with gaps."""
    front = (lambda: L.Masking(), lambda: L.Dense(3))
    return stack((5, 3), lambda: [make() for make in front + layers], padding=0, **options)


IMAGE = (7, 6, 2)
SEQUENCE = (5, 3)


def frozen(layer):
    layer.trainable = False
    return layer


def twice(layer, x, y):
    return L.Concatenate()([layer(x), layer(y)])


def embedded(x, **options):
    return L.Embedding(9, 3, **{"mask_zero": True} | options)(x)


def lone(shape, layer, **options):
    return stack(shape, lambda: [layer()], **options)


def dense(**options):
    return lone((4,), lambda: L.Dense(2), **options)
