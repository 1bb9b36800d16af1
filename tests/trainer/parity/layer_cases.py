"""Plain layers, random ones, and the graphs that join them."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

from case_makers import (
    IMAGE,
    SEQUENCE,
    Case,
    L,
    between,
    embedded,
    frozen,
    graph,
    keras,
    lone,
    masked,
    optimizers,
    stack,
    twice,
)


def inner_model():
    x = keras.Input((3,))
    return keras.Model(x, L.Add()([x, L.Dense(3, activation="tanh")(x)]))


def reused_later(x):
    shared = L.Dense(3, activation="tanh")
    return shared(L.Dense(3)(shared(x)))


def lookalike():
    class Dense(keras.layers.Dense):
        pass

    return Dense(2)


ACTIVATIONS = (
    *("relu", "tanh", "sigmoid", "softmax", "leaky_relu", "relu6", "elu", "selu", "softplus"),
    *("softsign", "hard_sigmoid", "silu", "gelu", "mish", "hard_silu"),
)

CORE = {
    f"dense_{name}": between((4,), lambda name=name: L.Dense(5, activation=name))
    for name in ACTIVATIONS
} | {
    "dense_exponential": stack((4,), lambda: [L.Rescaling(0.3), L.Dense(5, "exponential")]),
    "dense_without_bias": between(SEQUENCE, lambda: L.Dense(4, use_bias=False)),
    "activation_layers": stack(
        (4,),
        lambda: [
            *(L.Dense(6), L.LeakyReLU(0.1), L.Dense(6), L.ELU(0.7), L.Rescaling(8.0, 1.0)),
            *(L.ReLU(max_value=6), L.Dense(4), L.ReLU(negative_slope=0.2), L.Activation("tanh")),
            *(L.Identity(), L.Softmax()),
        ],
    ),
    "reshapes": stack(IMAGE, lambda: [L.Dense(2), L.Reshape((-1, 4)), L.Dense(2), L.Flatten()]),
    "open_dimension": stack((None, 3), lambda: [L.Conv1D(2, 2), L.GlobalMaxPooling1D()]),
    "batch_norm": between((4,), lambda: L.BatchNormalization(momentum=0.8), mixes_examples=True),
    "batch_norm_plain": between(
        IMAGE,
        lambda: L.BatchNormalization(axis=3, center=False, scale=False, epsilon=0.1),
        mixes_examples=True,
    ),
    "batch_norm_masked": masked(
        lambda: L.BatchNormalization(momentum=0.5),
        lambda: L.GlobalMaxPooling1D(),
        mixes_examples=True,
    ),
    "batch_norm_frozen": between((4,), lambda: frozen(L.BatchNormalization())),
    "batch_norm_told_not_to_train": graph(
        [(4,)],
        lambda x: L.BatchNormalization()(L.Dense(3)(x), training=False),
        mixes_examples=True,
    ),
    "layer_norm": between(SEQUENCE, lambda: L.LayerNormalization()),
    "layer_norm_two_axes": between(IMAGE, lambda: L.LayerNormalization([2, 3], center=False)),
    "layer_norm_first": stack((4,), lambda: [L.LayerNormalization(scale=False)]),
    "frozen_layers": stack((4,), lambda: [frozen(L.Dense(4)), L.Dense(3), frozen(L.Dense(2))]),
    "embedding": stack((4,), lambda: [L.Embedding(9, 3), L.Flatten(), L.Dense(2)], "int32"),
    "embedding_masked": stack(
        (4,),
        lambda: [L.Embedding(9, 3, mask_zero=True), L.GlobalAveragePooling1D(), L.Dense(2)],
        "int32",
        padding=0,
    ),
    "masking_by_value": stack(SEQUENCE, lambda: [L.Masking(-1.0), L.Conv1D(2, 2)], padding=-1),
    "masked_loss": masked(metrics=["mae"]),
}

GRAPHS = {
    "merges": graph(
        [(3,), (3,)],
        lambda x, y: L.Subtract()(
            [
                L.Average()([a := L.Dense(3, "tanh")(x), b := L.Dense(3, "tanh")(y), y]),
                L.Multiply()([L.Add()([a, a, b]), b, x]),
            ]
        ),
    ),
    "concatenate_steps": graph(
        [SEQUENCE, (2, 3)], lambda x, y: L.Dense(2)(L.Concatenate(1)([L.Dense(3)(x), y]))
    ),
    "shared_layer": graph([(3,)], reused_later),
    "shared_norm": graph([(3,), (3,)], lambda x, y: twice(L.LayerNormalization(), x, y)),
    "nested_models": graph(
        [(3,), (3,)],
        lambda x, y: keras.Sequential([L.Dense(3), frozen(inner_model()), L.Dense(2)])(
            twice(inner_model(), x, y)
        ),
        optimizer=lambda: optimizers.Adam(0.01),
    ),
    "inputs_by_name": Case(
        lambda: keras.Model(
            inputs := {"b": keras.Input((2,), name="b"), "a": keras.Input((3,), name="a")},
            L.Dense(2)(L.Concatenate()([inputs["b"], inputs["a"]])),
        )
    ),
    "masks_added": graph(
        [(5,), (5,)], lambda x, y: L.GRU(2)(L.Add()([embedded(x), embedded(y)])), "int32", padding=0
    ),
    "masks_side_by_side": graph(
        [(5,), (5,)],
        lambda x, y: L.GlobalAveragePooling1D()(L.Concatenate()([embedded(x), embedded(y)])),
        "int32",
        padding=0,
    ),
    "masks_end_to_end": graph(
        [(3,), (4,)],
        lambda x, y: L.GRU(2)(L.Concatenate(1)([embedded(x), embedded(y)])),
        "int32",
        padding=0,
    ),
    "mask_on_one_side": graph(
        [(5,), (5,)],
        lambda x, y: L.GRU(2)(L.Concatenate()([embedded(x), embedded(y, mask_zero=False)])),
        "int32",
        padding=0,
    ),
    "mask_into_a_nested_model": graph(
        [SEQUENCE], lambda x: keras.Sequential([L.GRU(2)])(L.Masking()(x)), padding=0
    ),
    "mask_out_of_a_nested_model": graph(
        [SEQUENCE], lambda x: L.GRU(2)(keras.Sequential([L.Masking(), L.Dense(2)])(x)), padding=0
    ),
}


def rotation(**options):
    return stack(IMAGE, lambda: [L.RandomRotation((-0.2, 0.4), **options), L.Conv2D(2, 3)])


RANDOM = {
    "dropout": between(SEQUENCE, lambda: L.Dropout(0.4)),
    "spatial_dropout_1d": between(SEQUENCE, lambda: L.SpatialDropout1D(0.4)),
    "spatial_dropout_2d": between(IMAGE, lambda: L.SpatialDropout2D(0.4)),
    **{
        f"flip_{mode}": between(IMAGE, lambda mode=mode: L.RandomFlip(mode))
        for mode in ("horizontal", "vertical", "horizontal_and_vertical")
    },
    **{f"rotation_{mode}": rotation(fill_mode=mode) for mode in ("reflect", "nearest")},
    "rotation_constant": rotation(fill_mode="constant", fill_value=0.7),
    "rotation_to_nearest": rotation(interpolation="nearest"),
}


DIFFERENTIATED = CASES = CORE | GRAPHS | RANDOM

# By the words that the refusal must hold.
REFUSED = {
    "which is not Keras's own": lone((4,), lookalike),
    "the operation Multiply": graph([(4,)], lambda x: L.Dense(2)(x * x)),
    "lora_": lone((4,), lambda: L.Dense(2, lora_rank=1)),
    "dtype=mixed_float16": lone((4,), lambda: L.Dense(2, dtype="mixed_float16")),
    "activation=log_softmax": lone((4,), lambda: L.Dense(2, "log_softmax")),
    "axis=1": lone(IMAGE, lambda: L.BatchNormalization(axis=1)),
    "noise_shape=": between(SEQUENCE, lambda: L.Dropout(0.5, (None, 1, 3))),
    "threshold=1": between((4,), lambda: L.ReLU(threshold=1)),
    "BatchNormalization in": lone(SEQUENCE, lambda: L.TimeDistributed(L.BatchNormalization())),
    "an input from a trainable layer": between(IMAGE, lambda: L.RandomRotation(0.1)),
    "fill_mode=wrap": rotation(fill_mode="wrap"),
    "broadcasting": graph([(3,), (1,)], lambda x, y: L.Add()([L.Dense(3)(x), y])),
    "listed in two places": graph(
        [(3,)], lambda x: keras.Sequential([shared := L.Dense(3)])(shared(x))
    ),
    "computed indices": stack((3,), lambda: [L.Rescaling(2), L.Embedding(20, 2)], "int32"),
}
