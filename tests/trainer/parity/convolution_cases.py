"""Convolutions and pools."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

from case_makers import IMAGE, L, between, frozen, graph, lone, optimizers, stack


def residual(x):
    x = L.Conv2D(3, 3, padding="same", activation="relu")(x)
    y = L.ReLU()(L.BatchNormalization()(L.Conv2D(3, 3, padding="same", use_bias=False)(x)))
    return L.Dense(2)(L.GlobalAveragePooling2D()(L.Add()([x, y])))


def wide_branches(x):
    pooled = [
        L.GlobalMaxPooling2D()(L.Conv2D(3, (rows, 7), activation="tanh")(x)) for rows in (1, 2, 5)
    ]
    return L.Dense(1, activation="sigmoid")(L.Concatenate()(pooled))


def pooled_and_kept(x):
    x = L.Conv1D(3, 2, activation="relu")(x)
    return L.Concatenate()([L.GlobalMaxPooling1D()(x), L.GlobalAveragePooling1D()(x)])


IMAGES = {
    "conv2d": between(IMAGE, lambda: L.Conv2D(3, (3, 2), activation="tanh")),
    "conv2d_same_strided": between(IMAGE, lambda: L.Conv2D(3, (2, 3), (3, 2), "same")),
    "conv2d_dilated": between(IMAGE, lambda: L.Conv2D(3, 2, 1, "same", dilation_rate=(2, 3))),
    "conv2d_frozen": between(IMAGE, lambda: frozen(L.Conv2D(3, 1, use_bias=False))),
    "conv1d_strided": between((9, 3), lambda: L.Conv1D(4, 3, 2, activation="gelu")),
    "conv1d_causal": between((9, 3), lambda: L.Conv1D(4, 3, padding="causal", dilation_rate=2)),
    "conv1d_causal_strided": between((8, 3), lambda: L.Conv1D(4, 3, 2, "causal")),
    "max_pool": between(IMAGE, lambda: L.MaxPooling2D()),
    "max_pool_overlapping": between(IMAGE, lambda: L.MaxPooling2D(3, 2, "same")),
    "max_pool_1d": between((9, 3), lambda: L.MaxPooling1D(2, padding="same")),
    "average_pool": between(IMAGE, lambda: L.AveragePooling2D((2, 3), 1)),
    "average_pool_same": between(IMAGE, lambda: L.AveragePooling2D(3, 2, "same")),
    "average_pool_1d": between((9, 3), lambda: L.AveragePooling1D(4, 3, "same")),
    "global_max": between(IMAGE, lambda: L.GlobalMaxPooling2D(keepdims=True)),
    "global_average": between(IMAGE, lambda: L.GlobalAveragePooling2D()),
    "conv_then_pool": stack(
        (10, 10, 1),
        lambda: [
            *(L.Conv2D(4, 3, padding="same", activation="relu"), L.MaxPooling2D()),
            *(L.Conv2D(16, 3, padding="same", activation="elu"), L.MaxPooling2D(3, 1)),
            *(L.Conv2D(3, 2, activation="silu"), L.MaxPooling2D(), L.Flatten()),
        ],
    ),
    "conv_then_global_max": stack(
        (40, 3), lambda: [L.Dense(3), L.Conv1D(4, 3, 2, "same"), L.GlobalMaxPooling1D()]
    ),
    "activation_then_pool": stack((6, 3), lambda: [L.Dense(3, "tanh"), L.MaxPooling1D(3, 1)]),
    "pooled_and_kept": graph([(20, 3)], pooled_and_kept),
    "wide_branches": graph([(24, 7, 1)], wide_branches, loss="binary_crossentropy"),
    "residual": graph([IMAGE], residual, mixes_examples=True),
}


def large(shape, layers, learning_rate=0.05, **options):
    return stack(shape, layers, optimizer=lambda: optimizers.SGD(learning_rate), **options)


# Large enough for a backend's tiles, threads and libraries, in sizes that leave remainders.
LARGE = {
    "large_dense": large((37, 131), lambda: [L.Dense(150, "tanh"), L.Dense(70)], 1.0),
    "large_conv2d": large(
        (21, 19, 3),
        lambda: [
            *(L.Conv2D(32, 3, padding="same", activation="tanh"), L.AveragePooling2D(2)),
            *(L.Conv2D(40, 3, activation="softsign"), L.Conv2D(17, 3, 2, "same", use_bias=False)),
            *(L.BatchNormalization(), L.Activation("tanh")),
        ],
        mixes_examples=True,
    ),
    "large_conv_then_pool": large(
        (14, 14, 1),
        lambda: [
            *(L.Conv2D(32, 3, padding="same", activation="relu"), L.MaxPooling2D()),
            *(L.Conv2D(48, 3, padding="same", activation="relu"), L.MaxPooling2D()),
        ],
    ),
    "large_wide_filter": large(
        (30, 130, 1), lambda: [L.Rescaling(0.2), L.Conv2D(42, (3, 130)), L.GlobalMaxPooling2D()]
    ),
    **{
        f"large_{kind.lower()}": large(
            (12, 35),
            lambda kind=kind: [
                L.Masking(),
                L.Bidirectional(getattr(L, kind)(50, return_sequences=True, recurrent_dropout=0.2)),
                *(L.LayerNormalization(), L.Dense(3)),
            ],
            padding=0,
        )
        for kind in ("GRU", "LSTM")
    },
}

DIFFERENTIATED = IMAGES
CASES = IMAGES | LARGE

# By the words that the refusal must hold.
REFUSED = {
    "groups=2": lone(IMAGE, lambda: L.Conv2D(2, 1, groups=2)),
    "data_format=channels_first": lone(IMAGE, lambda: L.Conv2D(2, 1, data_format="channels_first")),
}
