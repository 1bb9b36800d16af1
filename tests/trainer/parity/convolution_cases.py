"""Convolutions and pools, and the blocks that well-known models make of them."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

from case_makers import IMAGE, L, between, frozen, graph, keras, lone, optimizers, stack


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
    "global_average_channels_first": between(
        (9, 3), lambda: L.GlobalAveragePooling1D("channels_first")
    ),
    "global_max_channels_first": between(
        IMAGE, lambda: L.GlobalMaxPooling2D("channels_first", keepdims=True)
    ),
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

SERIES = (9, 4)
PICTURE = (7, 6, 4)

GROUPED = {
    "conv2d_groups": between(PICTURE, lambda: L.Conv2D(6, (3, 2), 1, "same", groups=2)),
    "conv2d_groups_pointwise": between(PICTURE, lambda: L.Conv2D(6, 1, groups=2)),
    "conv2d_group_for_each_channel": between(PICTURE, lambda: L.Conv2D(8, 3, 2, groups=4)),
    "conv1d_groups_causal": between(SERIES, lambda: L.Conv1D(2, 3, padding="causal", groups=2)),
    "depthwise2d": between(PICTURE, lambda: L.DepthwiseConv2D(3, 1, "same", activation="tanh")),
    "depthwise2d_strided": between(PICTURE, lambda: L.DepthwiseConv2D(5, 2, "same", 3)),
    "depthwise2d_dilated": between(
        PICTURE, lambda: L.DepthwiseConv2D((2, 3), dilation_rate=2, use_bias=False)
    ),
    "depthwise2d_one_channel": between((7, 6, 1), lambda: L.DepthwiseConv2D(2, depth_multiplier=3)),
    "depthwise2d_frozen": between(PICTURE, lambda: frozen(L.DepthwiseConv2D(2))),
    "depthwise1d": between(SERIES, lambda: L.DepthwiseConv1D(4, 3, "same", 2)),
    "depthwise_then_pool": stack(
        (12, 12, 3), lambda: [L.Dense(3), L.DepthwiseConv2D(3), L.GlobalMaxPooling2D()]
    ),
    "separable2d": between(PICTURE, lambda: L.SeparableConv2D(3, 3, 2, "same", activation="relu")),
    "separable2d_dilated": between(
        PICTURE, lambda: L.SeparableConv2D(5, 2, dilation_rate=2, depth_multiplier=2)
    ),
    "separable1d": between(SERIES, lambda: L.SeparableConv1D(3, 2, 1, "same", use_bias=False)),
    "convolution_regularizers": stack(
        PICTURE,
        lambda: [
            L.DepthwiseConv2D(2, depthwise_regularizer="l2", bias_regularizer="l1"),
            L.SeparableConv2D(3, 2, depthwise_regularizer="l1", pointwise_regularizer="l2"),
            L.Conv2DTranspose(2, 2, kernel_regularizer="l2"),
        ],
    ),
}


def every_transposed_window(padding):
    """Odd and even windows, shorter and longer than their strides, with each output padding."""

    def wire(x):
        x = L.Dense(2)(x)
        outputs = [
            L.Conv1DTranspose(2, window, stride, padding, output_padding=extra)(x)
            for window in (1, 2, 3, 4)
            for stride in (1, 2, 3)
            for extra in (None, *range(stride))
        ]
        return L.Concatenate(axis=1)(outputs)

    # TensorFlow refuses an output that the convolution would not turn back into the input.
    backend = "jax" if padding == "same" else "tensorflow"
    return graph([(3, 2)], wire, optimizer=lambda: optimizers.SGD(1.0), backend=backend)


TRANSPOSED = {
    "transposed2d": between(IMAGE, lambda: L.Conv2DTranspose(3, (3, 2), activation="tanh")),
    "transposed2d_doubling": between(IMAGE, lambda: L.Conv2DTranspose(3, 2, 2, use_bias=False)),
    "transposed2d_same": between(IMAGE, lambda: L.Conv2DTranspose(3, (3, 4), (2, 3), "same")),
    "transposed2d_output_padding": between(
        IMAGE, lambda: L.Conv2DTranspose(3, 3, (2, 3), "same", output_padding=(0, 2))
    ),
    "transposed2d_pointwise": between(IMAGE, lambda: L.Conv2DTranspose(3, 1, activation="relu")),
    "transposed2d_frozen": between(IMAGE, lambda: frozen(L.Conv2DTranspose(3, 3, 2))),
    # TensorFlow can dilate these only with oneDNN, which it leaves off on older processors.
    "transposed2d_dilated": between(
        IMAGE,
        lambda: L.Conv2DTranspose(3, (2, 3), padding="same", dilation_rate=(3, 2)),
        backend="jax",
    ),
    "transposed1d_dilated": between(
        SERIES, lambda: L.Conv1DTranspose(3, 3, dilation_rate=2), backend="jax"
    ),
}


def normalized(x, filters, window=3, strides=1, activation=None, **options):
    x = L.Conv2D(filters, window, strides, "same", **{"use_bias": False} | options)(x)
    x = L.BatchNormalization()(x)
    return activation(x) if activation else x


def block(wire, shape=(6, 5, 3), learning_rate=0.05, **options):
    """After a trained layer, and before one that a normalization cannot cancel."""
    return graph(
        [shape],
        lambda x: L.Dense(2)(wire(L.Dense(shape[-1])(x))),
        **{"optimizer": lambda: optimizers.SGD(learning_rate), "mixes_examples": True} | options,
    )


def bottleneck(x, filters=4, strides=1, projected=False, activation="relu"):
    y = normalized(x, filters, 1, strides, L.Activation(activation), use_bias=True)
    y = normalized(y, filters, 3, 1, L.Activation(activation), use_bias=True)
    y = normalized(y, x.shape[-1] + projected, 1)
    shortcut = normalized(x, y.shape[-1], 1, strides) if projected else x
    return L.Activation(activation)(L.Add()([shortcut, y]))


def inverted_residual(x, filters=6, activation=lambda: L.ReLU(6.0), window=3):
    y = normalized(x, filters, 1, 1, activation())
    y = L.DepthwiseConv2D(window, padding="same", use_bias=False)(y)
    return L.Add()([x, normalized(activation()(L.BatchNormalization()(y)), x.shape[-1], 1)])


def squeeze_and_excite(x):
    x = normalized(x, 5, activation=L.Activation("swish"))
    gate = L.Reshape((1, 1, 5))(L.GlobalAveragePooling2D()(x))
    gate = L.Conv2D(5, 1, activation="sigmoid")(L.Conv2D(2, 1, activation="swish")(gate))
    return L.Multiply()([x, gate])


def dense_block(x):
    for _ in range(3):
        grown = L.Conv2D(2, 3, padding="same", use_bias=False)(L.ReLU()(L.BatchNormalization()(x)))
        x = L.Concatenate()([x, grown])
    return L.AveragePooling2D(2)(x)


def frozen_normalization(x):
    y = L.ReLU()(frozen(L.BatchNormalization())(L.Conv2D(4, 3, padding="same")(x)))
    return L.ReLU()(L.Add()([x, frozen(L.BatchNormalization())(L.Conv2D(3, 1)(y))]))


def read_twice(x):
    branches = [L.Conv2D(3, window, 2, "same")(x) for window in (1, 3)]
    return L.Add()([*branches, L.DepthwiseConv2D(3, 2, "same")(x), L.MaxPooling2D(3, 2, "same")(x)])


def normalized_and_kept(x):
    """What comes before the activation is read again, so the two cannot be fused."""
    y = normalized(x, 3)
    z = normalized(x, 3, 1)
    both = L.Concatenate()([L.ReLU()(y), y, L.ReLU()(L.Add()([z, z]))])
    # The rounding of a larger loss would drown its finite differences.
    return L.Rescaling(0.4)(both)


def u_net(x):
    kept = normalized(x, 4, activation=L.ReLU())
    y = L.SeparableConv2D(5, 3, padding="same", activation="relu")(L.MaxPooling2D()(kept))
    y = L.ReLU()(L.BatchNormalization()(L.Conv2DTranspose(3, 3, 2, "same")(y)))
    return L.Conv2D(2, 3, padding="same")(L.Concatenate()([kept, y]))


ACTIVATIONS = {
    "relu": lambda: L.ReLU(),
    "relu6": lambda: L.ReLU(6.0),
    "swish": lambda: L.Activation("swish"),
    "hard_swish": lambda: L.Activation("hard_swish"),
    "leaky": lambda: L.LeakyReLU(0.1),
}


def steeply_normalized(x, activation):
    """With a gamma that takes values past each kink, once with a bias and once without."""
    for use_bias in (True, False):
        x = L.Conv2D(4, 3, padding="same", use_bias=use_bias)(x)
        x = activation()(L.BatchNormalization(gamma_initializer=keras.initializers.Constant(3))(x))
    return x


BLOCKS = {
    **{
        f"block_{name}": block(lambda x, make=make: steeply_normalized(x, make), learning_rate=0.01)
        for name, make in ACTIVATIONS.items()
    },
    "block_bottleneck": block(lambda x: bottleneck(bottleneck(x))),
    "block_bottleneck_projected": block(lambda x: bottleneck(x, strides=2, projected=True)),
    "block_inverted_residual": block(inverted_residual),
    "block_squeeze_and_excite": block(squeeze_and_excite),
    "block_dense": block(dense_block),
    "block_frozen_normalization": block(frozen_normalization, mixes_examples=False),
    "block_read_twice": block(read_twice, mixes_examples=False),
    "block_normalized_and_kept": block(normalized_and_kept),
    "block_u_net": block(u_net, (6, 4, 3)),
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
    # These have no kinks, since one of so many values would be within rounding of one.
    "large_3x3": large(
        (9, 11, 64),
        lambda: [
            *(L.Conv2D(64, 3, padding="same", activation="tanh"), L.Conv2D(81, 3)),
            *(L.Conv2D(63, 3, padding="same", activation="tanh"), L.Conv2D(15, 1, 2)),
        ],
    ),
    "large_depthwise": large(
        (13, 19, 15),
        lambda: [
            *(L.Dense(15), L.DepthwiseConv2D(3, 1, "same"), L.SeparableConv2D(17, 5, 1, "same")),
            *(L.DepthwiseConv2D(3, 2, "same", 4, activation="tanh"), L.SeparableConv2D(64, 3)),
            *(L.DepthwiseConv2D(7, 1, "same"), L.Dense(3)),
        ],
    ),
    "large_groups": large(
        (9, 7, 34),
        lambda: [
            *(L.Dense(34), L.Conv2D(130, 3, 1, "same", groups=2, activation="tanh")),
            *(L.Conv2D(65, 3, 2, "same", groups=13), L.Conv2D(15, 1, groups=5)),
        ],
    ),
    "large_transposed": large(
        (5, 3, 17),
        lambda: [
            *(L.Dense(65), L.Conv2DTranspose(64, 3, 1, "same", activation="tanh")),
            *(L.Conv2DTranspose(33, 2, 2), L.Conv2DTranspose(3, 4, 2, "same")),
        ],
    ),
    # Keras rounds every array, and not only the operands of products.
    "large_convolutions_in_bfloat16": large(
        (6, 7, 9),
        lambda: [
            *(L.Conv2D(65, 3, 1, "same", activation="tanh"), L.SeparableConv2D(66, 3, 1, "same")),
            *(L.Conv2D(130, 2, groups=2, activation="tanh"), L.Conv2DTranspose(17, 2, 2)),
        ],
        policy="mixed_bfloat16",
        backend="jax",
        tolerance={"rtol": 5e-3, "atol": 3e-4},
    ),
    "large_bottleneck": block(
        lambda x: bottleneck(x, 65, 2, projected=True, activation="swish"), (13, 11, 17)
    ),
    "large_inverted_residual": block(
        lambda x: inverted_residual(x, 72, ACTIVATIONS["swish"], 5), (9, 11, 16)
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

DIFFERENTIATED = IMAGES | GROUPED | TRANSPOSED | BLOCKS
CASES = (
    DIFFERENTIATED
    | LARGE
    | {f"transposed_windows_{kind}": every_transposed_window(kind) for kind in ("valid", "same")}
)

# By the words that the refusal must hold.
REFUSED = {
    "data_format=channels_first": lone(IMAGE, lambda: L.Conv2D(2, 1, data_format="channels_first")),
}
