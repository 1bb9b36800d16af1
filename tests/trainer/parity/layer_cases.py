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


def shared_by_models(x):
    """Only the later listings say that they are shared, but for the one in the outer model."""
    first, second = L.Dense(3, "tanh"), L.Dense(3, "tanh")
    inner = keras.Input((3,))
    both = keras.Model(inner, second(first(inner)))
    return keras.Sequential([L.Dense(3), second])(both(keras.Sequential([first])(second(x))))


def forked(x, y):
    """A nested model with inputs and outputs by name, which also gives the last output."""
    inputs = {"q": keras.Input((3,)), "p": keras.Input((2,))}
    fork = keras.Model(inputs, {"z": L.Dense(3)(inputs["p"]), "a": L.Dense(3, "tanh")(inputs["q"])})
    ends = fork({"q": x, "p": y})
    return inner_model()(L.Subtract()([ends["z"], ends["a"]]))


def told_not_to_train(x):
    base = keras.Sequential([L.Dense(3), L.Dropout(0.4), L.BatchNormalization()])
    return L.Dense(2)(base(x, training=False))


def adapted(**options):
    """A Normalization that notices new weights, as it does when Keras loads them from a file."""
    layer = L.Normalization(**options)
    call = layer.call

    def refreshed(inputs):
        layer.finalize_state()
        return call(inputs)

    layer.call = refreshed
    return layer


def pooled(x):
    return L.GlobalAveragePooling1D()(x)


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
    "dense_log_softmax": lone((4,), lambda: L.Dense(3, "log_softmax")),
    "dense_without_bias": between(SEQUENCE, lambda: L.Dense(4, use_bias=False)),
    "activation_layers": stack(
        (4,),
        lambda: [
            *(L.Dense(6), L.LeakyReLU(0.1), L.Dense(6), L.ELU(0.7), L.Rescaling(8.0, 1.0)),
            *(L.ReLU(max_value=6), L.Dense(4), L.ReLU(negative_slope=0.2), L.Activation("tanh")),
            *(L.Identity(), L.Softmax()),
        ],
    ),
    "activation_as_a_layer": between((4,), lambda: L.Dense(5, L.LeakyReLU(0.1))),
    "relu_capped": between((4,), lambda: L.ReLU(0.8, 0.1)),
    "prelu": between(IMAGE, lambda: L.PReLU()),
    "prelu_shared": between(IMAGE, lambda: L.PReLU(shared_axes=[1, 2])),
    "softmax_over_pixels": between(IMAGE, lambda: L.Softmax([1, 2])),
    "softmax_masked": graph(
        [SEQUENCE], lambda x: keras.ops.negative(L.Softmax(1)(L.Dense(3)(x), mask=x > -0.5))
    ),
    "einsum_dense": stack(
        SEQUENCE,
        lambda: [
            L.EinsumDense("abc,cde->abde", (5, 2, 4), "tanh", bias_axes="de"),
            L.EinsumDense("abcd,cde->abe", (5, 3)),
            L.EinsumDense("...x,xy->...y", 2, bias_axes="y"),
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
    "batch_norm_first_axis": between(
        IMAGE, lambda: L.BatchNormalization(axis=1), mixes_examples=True
    ),
    "group_norm": between((3, 2, 6), lambda: L.GroupNormalization(2)),
    "instance_norm": between(SEQUENCE, lambda: L.GroupNormalization(-1, scale=False)),
    "unit_norm": between(SEQUENCE, lambda: L.UnitNormalization(1)),
    "rms_norm": between(SEQUENCE, lambda: L.RMSNormalization()),
    "normalization": between(IMAGE, adapted),
    "normalization_inverted": between(IMAGE, lambda: adapted(axis=(1, 3), invert=True)),
    "normalization_given": between(IMAGE, lambda: L.Normalization(mean=[1, 2], variance=[4, 9])),
    "normalization_of_all": between(IMAGE, lambda: L.Normalization(None, mean=1.0, variance=4.0)),
    "rescaling_channels": between(IMAGE, lambda: L.Rescaling([0.5, 2.0], [1.0, -1.0])),
    "layer_norm_first_axis": between(IMAGE, lambda: L.LayerNormalization(1)),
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

RESHAPING = {
    "permute": between(IMAGE, lambda: L.Permute((3, 1, 2))),
    "repeat_vector": between((4,), lambda: L.RepeatVector(3)),
    "zero_padding_1d": between(SEQUENCE, lambda: L.ZeroPadding1D((2, 1))),
    "zero_padding_2d": between(IMAGE, lambda: L.ZeroPadding2D(((0, 1), (2, 3)))),
    "zero_padding_folded": stack(
        IMAGE,
        lambda: [
            *(L.Dense(3), L.ZeroPadding2D(((0, 1), (2, 1))), L.Conv2D(3, 3, 2, activation="relu")),
            *(L.ZeroPadding2D(1), L.MaxPooling2D(3, 2), L.Reshape((-1, 3)), L.ZeroPadding1D(1)),
            L.Conv1D(2, 3),
        ],
    ),
    "zero_padding_not_folded": stack(
        IMAGE,
        lambda: [
            *(L.Dense(3), L.ZeroPadding2D(1), L.MaxPooling2D(2), L.ZeroPadding2D(3)),
            *(L.Conv2D(2, 2), L.ZeroPadding2D(1), L.AveragePooling2D(3)),
        ],
    ),
    "cropping_1d": between(SEQUENCE, lambda: L.Cropping1D((1, 2))),
    "cropping_2d": between(IMAGE, lambda: L.Cropping2D(((0, 2), (1, 1)))),
    "center_crop": between(IMAGE, lambda: L.CenterCrop(4, 3)),
    "center_crop_larger": between(IMAGE, lambda: L.CenterCrop(5, 9)),
    "upsampling_1d": between(SEQUENCE, lambda: L.UpSampling1D(3)),
    "upsampling_2d": between(IMAGE, lambda: L.UpSampling2D((2, 3))),
    "upsampling_bilinear": between(IMAGE, lambda: L.UpSampling2D((3, 2), interpolation="bilinear")),
    "resizing": between(IMAGE, lambda: L.Resizing(3, 10)),
    "resizing_nearest": between(IMAGE, lambda: L.Resizing(9, 5, "nearest")),
    "resizing_cropped": between(IMAGE, lambda: L.Resizing(3, 5, crop_to_aspect_ratio=True)),
}

GRAPHS = {
    **{
        f"broadcast_{name.lower()}": graph(
            [IMAGE, (2,), (7, 1, 1)],
            lambda x, y, z, name=name: getattr(L, name)()([L.Dense(2)(y), L.Dense(2)(x), z]),
        )
        for name in ("Add", "Average", "Multiply", "Maximum", "Minimum")
    },
    **{
        f"masks_in_{name.lower()}": graph(
            [(5,), (5,)],
            lambda x, y, name=name: L.GRU(2)(getattr(L, name)()([embedded(x), embedded(y)])),
            "int32",
            padding=0,
        )
        for name in ("Multiply", "Maximum")
    },
    "masks_on_one_end": graph(
        [(3,), (4,)],
        lambda x, y: pooled(L.Concatenate(1)([embedded(x), embedded(y, mask_zero=False)])),
        "int32",
        padding=0,
    ),
    "dot_of_vectors": graph(
        [(3,), (4,)], lambda x, y: L.Dot(1, normalize=True)([L.Dense(4)(x), L.Dense(4)(y)])
    ),
    "dot_of_matrices": graph(
        [SEQUENCE, (2, 5)], lambda x, y: L.Dot((1, 2))([L.Dense(3)(x), L.Dense(5)(y)])
    ),
    "shared_by_models": graph([(3,)], shared_by_models, optimizer=lambda: optimizers.Adam(0.01)),
    "nested_by_name": graph([(3,), (2,)], forked),
    "nested_told_not_to_train": graph([(3,)], told_not_to_train, mixes_examples=True),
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
    "shared_batch_norm_added": graph(
        [(3,), (3,)],
        lambda x, y: L.Dense(2)(
            L.Add()([(norm := L.BatchNormalization(momentum=0.5))(x), norm(y)])
        ),
        mixes_examples=True,
    ),
    "shared_batch_norm": graph(
        [(3,), (3,)],
        lambda x, y: twice(L.BatchNormalization(momentum=0.5), x, y),
        mixes_examples=True,
    ),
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


def first(layer):
    return stack(IMAGE, lambda: [layer(), L.Conv2D(2, 3)])


def rotation(**options):
    return first(lambda: L.RandomRotation((-0.2, 0.4), **options))


RANDOM = {
    "dropout": between(SEQUENCE, lambda: L.Dropout(0.4)),
    "dropout_of_whole_examples": between(IMAGE, lambda: L.Dropout(0.4, (None, 1, 1, 1))),
    "dropout_of_steps": between(SEQUENCE, lambda: L.Dropout(0.4, (None, 5, 1))),
    "gaussian_noise": between(SEQUENCE, lambda: L.GaussianNoise(0.4)),
    "gaussian_dropout": between(SEQUENCE, lambda: L.GaussianDropout(0.2)),
    "zoom": first(lambda: L.RandomZoom(0.3)),
    "zoom_each_way": first(lambda: L.RandomZoom((0.1, 0.4), (-0.3, 0.1), "constant")),
    "translation": first(lambda: L.RandomTranslation(0.3, (-0.1, 0.4), "nearest")),
    "contrast": between(IMAGE, lambda: L.RandomContrast(0.5, (-1, 2))),
    "brightness": between(IMAGE, lambda: L.RandomBrightness(0.3, (-1, 2))),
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


DIFFERENTIATED = CORE | RESHAPING | GRAPHS | RANDOM
CASES = DIFFERENTIATED | {"relu_threshold": between((4,), lambda: L.ReLU(None, 0.1, 0.3))}

# By the words that the refusal must hold.
REFUSED = {
    "which is not Keras's own": lone((4,), lookalike),
    "lora_": lone((4,), lambda: L.Dense(2, lora_rank=1)),
    "dtype=mixed_float16": lone((4,), lambda: L.Dense(2, dtype="mixed_float16")),
    "activation=sparsemax": lone((4,), lambda: L.Dense(2, "sparsemax")),
    "the ZeroPadding3D layer": between((2, 2, 2, 2), lambda: L.ZeroPadding3D()),
    "noise_shape=": between(SEQUENCE, lambda: L.Dropout(0.5, (1, 5, 3))),
    "interpolation=bicubic": between(IMAGE, lambda: L.Resizing(3, 3, "bicubic")),
    "in the RandomCrop layer": first(lambda: L.RandomCrop(4, 4)),
    "equation=": lone(SEQUENCE, lambda: L.EinsumDense("abc,bd->adc", (2, 3))),
    "BatchNormalization in": lone(SEQUENCE, lambda: L.TimeDistributed(L.BatchNormalization())),
    "an input from a trainable layer": between(IMAGE, lambda: L.RandomRotation(0.1)),
    "fill_mode=wrap": rotation(fill_mode="wrap"),
}
