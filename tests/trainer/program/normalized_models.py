"""Models that need whole batches, whose graphs each try recomputation in another way."""

from pathlib import Path

import numpy as np

IMAGE = (16, 16, 3)
SEQUENCE = (48, 3)


def _block(x, filters, size=3, activation="relu"):
    from keras import layers

    x = layers.BatchNormalization()(layers.Conv2D(filters, size, padding="same")(x))
    return layers.Activation(activation)(x) if activation else x


def _residual(x):
    from keras import layers

    x = layers.MaxPooling2D(2, 1, "same")(layers.Conv2D(32, 1, activation="relu")(x))
    for _ in range(5):
        x = layers.ReLU()(layers.Add()([x, _block(_block(x, 8, 1), 32, 1, None)]))
    return layers.GlobalAveragePooling2D()(x)


def _dense(x):
    from keras import layers

    x = _block(x, 16, 1)
    for _ in range(6):
        normalized = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.Concatenate()([x, layers.Conv2D(8, 1)(normalized)])
    return layers.GlobalAveragePooling2D()(x)


def _long_skips(x):
    from keras import layers

    skips = []
    for _ in range(3):
        x = layers.Dropout(0.2)(_block(x, 24, 1, "silu"))
        skips.append(x)
    for skip in reversed(skips):
        x = _block(layers.Concatenate()([x, skip]), 24, 1)
    return layers.GlobalMaxPooling2D()(x)


def _masked(x):
    from keras import layers

    x = layers.Masking()(x)
    for _ in range(4):
        x = layers.BatchNormalization()(layers.Dense(128, "tanh")(x))
        x = layers.GRU(8, return_sequences=True, dropout=0.2)(x)
    return layers.GlobalAveragePooling1D()(x)


def _hinge(x):
    """It has no BatchNormalization, but its loss first looks at all the targets of a batch."""
    from keras import layers

    for _ in range(6):
        x = layers.Conv2D(32, 1, activation="tanh")(x)
    return layers.GlobalAveragePooling2D()(x)


BODIES = {
    "residual": _residual,
    "dense": _dense,
    "long_skips": _long_skips,
    "masked": _masked,
    "hinge": _hinge,
}


def save(name: str, folder: Path, examples: int) -> None:
    """Leaves model.keras, x.npy and y.npy in the folder. Needs Keras."""
    import keras

    keras.utils.set_random_seed(0)
    if name == "ResNet50":
        model = keras.applications.ResNet50(weights=None)
    else:
        x = keras.Input(SEQUENCE if name == "masked" else IMAGE)
        model = keras.Model(x, keras.layers.Dense(4, "softmax")(BODIES[name](x)))
    model.compile("adam", "hinge" if name == "hinge" else "sparse_categorical_crossentropy")
    model.save(folder / "model.keras")
    rng = np.random.default_rng(0)
    values = rng.standard_normal((examples, *model.input_shape[1:]), np.float32)
    if name == "masked":
        values[rng.random(values.shape[:2]) < 0.3] = 0
    np.save(folder / "x.npy", values)
    labels = rng.integers(0, model.output_shape[1], examples)
    np.save(folder / "y.npy", np.eye(4)[labels] if name == "hinge" else labels)
