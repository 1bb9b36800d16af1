"""Five Keras models of the usual kinds, made of stock layers, at sizes that people train.

The sizes were chosen before anything was timed. A model takes Keras's global dtype policy.
`benchmarks/stock_torch_models.py` has the same five in plain PyTorch.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.models import Arrays, Workload


def _classifier(model: Any, optimizer: Any) -> Any:
    """Compiles a model that ends in a softmax."""
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def resnet50() -> Any:
    import keras

    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    return _classifier(keras.applications.ResNet50(weights=None), optimizer)


def mobilenet_v2() -> Any:
    import keras

    return _classifier(keras.applications.MobileNetV2((224, 224, 3), weights=None), "adam")


def transformer() -> Any:
    """Classifies texts of 128 tokens. Keras has no stock layer that encodes their positions."""
    from keras import Input, Model, layers

    tokens = Input((128,), dtype="int32")
    x = layers.Embedding(20_000, 128)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(num_heads=4, key_dim=32)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0.1)(attended)]))
        fed = layers.Dense(128)(layers.Dense(512, "relu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0.1)(fed)]))
    topic = layers.Dense(4, "softmax")(layers.GlobalAveragePooling1D()(x))
    return _classifier(Model(tokens, topic), "adam")


def wide_mlp() -> Any:
    from keras import Input, Sequential, layers

    hidden = [layers.Dense(2048, "relu") for _ in range(3)]
    return _classifier(Sequential([Input((784,)), *hidden, layers.Dense(10, "softmax")]), "adam")


def lstm_language_model() -> Any:
    """Predicts each next word of 64, from a vocabulary of 10,000."""
    import keras
    from keras import Input, layers

    stack = [Input((64,), dtype="int32"), layers.Embedding(10_000, 256)]
    stack += [layers.LSTM(512, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([*stack, layers.Dense(10_000)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def _numbers(shape: tuple[int, ...], classes: int, random: Any, count: int) -> Arrays:
    inputs = random.standard_normal((count, *shape), dtype=np.float32)
    return inputs, random.integers(classes, size=count)


def _texts(random: Any, count: int) -> Arrays:
    return random.integers(20_000, size=(count, 128), dtype=np.int32), random.integers(
        4, size=count
    )


def _next_words(random: Any, count: int) -> Arrays:
    words = random.integers(10_000, size=(count, 65))
    return words[:, :-1].astype(np.int32), words[:, 1:].copy()


_photos = partial(_numbers, (224, 224, 3), 1000)

STOCK_WORKLOADS = {
    "resnet50": Workload(resnet50, 16, _photos),
    "mobilenet_v2": Workload(mobilenet_v2, 32, _photos),
    "transformer": Workload(transformer, 32, _texts),
    "wide_mlp": Workload(wide_mlp, 256, partial(_numbers, (784,), 10)),
    "lstm_language_model": Workload(lstm_language_model, 32, _next_words),
}
