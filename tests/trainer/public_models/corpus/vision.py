"""Models of pictures."""

import keras
from keras import callbacks, layers, ops, optimizers, regularizers

from corpus.training import (
    BINARY,
    CATEGORICAL,
    SPARSE,
    Training,
    chain,
    fractions,
    from_logits,
    labels,
    numbers,
    one_hot,
    pixels,
    py_dataset,
    tf_dataset,
    through,
)


def _convolution(filters, size=3, **options):
    return layers.Conv2D(filters, size, **{"padding": "same", "activation": "relu"} | options)


def _normalized(layer):
    return [layer, layers.BatchNormalization(), layers.Activation("relu")]


def mnist_convnet():
    stack = [layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Conv2D(64, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = chain((28, 28, 1), *stack, layers.Dropout(0.5), layers.Dense(10, "softmax"))
    model.compile("adam", CATEGORICAL, metrics=["accuracy"])
    return Training(model, pixels(28, 1) / 255, one_hot(10), validation_split=0.1)


def lenet():
    stack = [layers.ZeroPadding2D(2)]
    for filters in (6, 16):
        stack += [layers.Conv2D(filters, 5, activation="tanh"), layers.AveragePooling2D(2)]
    stack += [layers.Flatten(), layers.Dense(120, "tanh"), layers.Dense(84, "tanh")]
    model = chain((28, 28, 1), *stack, layers.Dense(10))
    rate = optimizers.schedules.ExponentialDecay(0.05, 2, 0.5, staircase=True)
    model.compile(optimizers.SGD(rate), from_logits(), metrics=["accuracy"])
    return Training(model, pixels(28, 1) / 255, labels(10))


def augmented_flower_classifier():
    changes = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
    stack = [keras.Sequential(changes), layers.Rescaling(1 / 255)]
    for filters in (16, 32):
        stack += [_convolution(filters), layers.MaxPooling2D()]
    stack += [layers.Dropout(0.2), layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(5)]
    model = chain((20, 20, 3), *stack)
    model.compile(optimizers.Adam(1e-4), from_logits(), metrics=["accuracy"])
    return Training(model, pixels(20), labels(5))


def resized_and_shifted_pictures():
    stack = [layers.Resizing(20, 20), layers.CenterCrop(16, 16), layers.Rescaling(1 / 255)]
    stack += [layers.RandomTranslation(0.1, 0.1), layers.RandomContrast(0.1), _convolution(16)]
    model = chain((27, 27, 3), *stack, layers.GlobalMaxPooling2D(), layers.Dense(5, "softmax"))
    model.compile("rmsprop", SPARSE, metrics=["accuracy"])
    return Training(model, pixels(27).astype("uint8"), labels(5))


def small_xception():
    photos = keras.Input((32, 32, 3))
    entry = layers.Conv2D(16, 3, strides=2, padding="same")
    x = through(photos, layers.Rescaling(1 / 255), *_normalized(entry))
    for size in (24, 32):
        shortcut = layers.Conv2D(size, 1, strides=2, padding="same")(x)
        for _ in range(2):
            separable = layers.SeparableConv2D(size, 3, padding="same")
            x = through(x, layers.Activation("relu"), separable, layers.BatchNormalization())
        x = layers.add([layers.MaxPooling2D(3, strides=2, padding="same")(x), shortcut])
    x = through(x, layers.GlobalAveragePooling2D(), layers.Dropout(0.25), layers.Dense(1))
    model = keras.Model(photos, x)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(optimizers.Adam(3e-4), loss, metrics=[keras.metrics.BinaryAccuracy(name="acc")])
    return Training(model, pixels(32), labels(2))


def cifar_resnet_with_weight_penalty():
    def convolution(filters, size, strides=1):
        options = {"kernel_initializer": "he_normal", "kernel_regularizer": regularizers.L2(1e-3)}
        return layers.Conv2D(filters, size, strides, "same", **options)

    photos = keras.Input((16, 16, 3))
    x = through(photos, *_normalized(convolution(16, 3)))
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        y = through(x, *_normalized(convolution(filters, 3, strides)), convolution(filters, 3))
        shortcut = x if strides == 1 else convolution(filters, 1, strides)(x)
        x = layers.ReLU()(shortcut + layers.BatchNormalization()(y))
    head = [layers.AveragePooling2D(4), layers.Flatten(), layers.Dense(10, "softmax")]
    model = keras.Model(photos, through(x, *head))
    rate = optimizers.schedules.CosineDecay(1e-4, 4, warmup_target=1e-3, warmup_steps=2)
    model.compile(optimizers.SGD(rate, 0.9), CATEGORICAL, metrics=["top_k_categorical_accuracy"])
    return Training(model, pixels(16) / 255, one_hot(10))


def resnext_with_squeeze_and_excitation():
    photos = keras.Input((12, 12, 3))
    x = through(photos, *_normalized(layers.Conv2D(32, 3, use_bias=False)))
    grouped = layers.Conv2D(32, 3, padding="same", groups=8, use_bias=False)
    y = through(x, *_normalized(grouped))
    squeezed = layers.GlobalAveragePooling2D()(y)
    gates = [layers.Dense(8, "relu"), layers.Dense(32, "sigmoid"), layers.Reshape((1, 1, 32))]
    x = layers.add([x, layers.multiply([y, through(squeezed, *gates)])])
    model = keras.Model(photos, through(x, layers.GlobalAveragePooling2D(), layers.Dense(10)))
    model.compile(optimizers.SGD(0.01, 0.9, nesterov=True), from_logits())
    return Training(model, pixels(12) / 255, labels(10))


def convmixer():
    def activated(x):
        return through(x, layers.Activation("gelu"), layers.BatchNormalization())

    photos = keras.Input((16, 16, 3))
    x = activated(through(photos, layers.Rescaling(1 / 255), layers.Conv2D(32, 2, strides=2)))
    for _ in range(2):
        x = layers.Add()([activated(layers.DepthwiseConv2D(5, padding="same")(x)), x])
        x = activated(layers.Conv2D(32, 1)(x))
    x = through(x, layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax"))
    model = keras.Model(photos, x)
    model.compile(optimizers.AdamW(1e-3, weight_decay=1e-4), SPARSE, metrics=["accuracy"])
    return Training(model, pixels(16), labels(10))


def mlp_mixer():
    photos = keras.Input((16, 16, 3))
    x = through(photos, layers.Conv2D(24, 4, strides=4), layers.Reshape((16, 24)))
    for _ in range(2):
        y = ops.transpose(layers.LayerNormalization(epsilon=1e-6)(x), (0, 2, 1))
        x += layers.Permute((2, 1))(through(y, layers.Dense(16, "gelu"), layers.Dense(16)))
        x += through(x, layers.LayerNormalization(), layers.Dense(48, "gelu"), layers.Dense(24))
    model = keras.Model(photos, layers.Dense(10)(ops.mean(x, axis=1)))
    metrics = [keras.metrics.SparseTopKCategoricalAccuracy(5, name="top5")]
    model.compile(optimizers.AdamW(1e-3), from_logits(), metrics=metrics)
    return Training(model, pixels(16) / 255, labels(10))


def vision_transformer():
    photos, examples = keras.Input((16, 16, 3)), pixels(16)
    standardize = layers.Normalization()
    standardize.adapt(examples)
    x = through(photos, standardize, layers.Conv2D(32, 4, strides=4), layers.Reshape((-1, 32)))
    for _ in range(2):
        y = layers.LayerNormalization(epsilon=1e-6)(x)
        x = layers.Add()([x, layers.MultiHeadAttention(4, 32, dropout=0.1)(y, y)])
        feed = [layers.Dense(64, keras.activations.gelu), layers.Dropout(0.1), layers.Dense(32)]
        x = layers.Add()([x, through(x, layers.LayerNormalization(epsilon=1e-6), *feed)])
    x = through(x, layers.LayerNormalization(), layers.Flatten(), layers.Dense(10))
    model = keras.Model(photos, x)
    model.compile(optimizers.AdamW(1e-3, weight_decay=1e-4), from_logits(), metrics=["accuracy"])
    return Training(model, examples, labels(10))


def unet():
    x = photos = keras.Input((32, 32, 3))
    skips = []
    for filters in (8, 16, 32):
        skips.append(through(x, _convolution(filters), _convolution(filters)))
        x = through(skips[-1], layers.MaxPooling2D(), layers.Dropout(0.3))
    x = _convolution(64)(x)
    for skip in reversed(skips):
        filters = skip.shape[-1]
        x = layers.concatenate([layers.Conv2DTranspose(filters, 2, strides=2)(x), skip])
        x = through(x, _convolution(filters), _convolution(filters))
    model = keras.Model(photos, layers.Conv2D(3, 1, activation="softmax")(x))
    model.compile(optimizers.Adam(1e-4), SPARSE, metrics=["accuracy"])
    return Training(
        model,
        py_dataset(pixels(32) / 255, labels(3, 32, 32, 1)),
        validation_data=py_dataset(pixels(32) / 255, labels(3, 32, 32, 1)),
        callbacks=[callbacks.ModelCheckpoint("segmenter.keras", save_best_only=True)],
    )


def unet_with_valid_convolutions():
    def twice(x, filters):
        return through(x, *(_convolution(filters, padding="valid") for _ in range(2)))

    cells = keras.Input((28, 28, 1))
    skip = twice(cells, 8)
    x = through(twice(layers.MaxPooling2D()(skip), 16), layers.UpSampling2D(), _convolution(8, 2))
    x = twice(layers.concatenate([layers.Cropping2D(4)(skip), x]), 8)
    model = keras.Model(cells, layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile(optimizers.SGD(0.01, 0.99), BINARY, metrics=["precision", "recall"])
    return Training(model, pixels(28, 1) / 255, labels(2, 12, 12, 1))


def deeplab():
    photos = keras.Input((32, 32, 3))
    x = through(photos, _convolution(8, strides=2), _convolution(16, strides=2))
    pooled = [layers.AveragePooling2D(8), _convolution(8, 1)]
    branches = [through(x, *pooled, layers.UpSampling2D(8, interpolation="bilinear"))]
    for rate in (1, 2, 3):
        dilated = layers.Conv2D(8, 3, padding="same", dilation_rate=rate, use_bias=False)
        branches.append(ops.relu(through(x, dilated, layers.BatchNormalization())))
    larger = layers.UpSampling2D(4, interpolation="bilinear")
    model = keras.Model(
        photos, through(branches, layers.Concatenate(), larger, layers.Conv2D(5, 1))
    )
    model.compile(optimizers.Adam(1e-3), from_logits(), metrics=["accuracy"])
    return Training(model, pixels(32) / 255, labels(5, 32, 32))


def segmenter_with_dice_loss():
    stack = [_convolution(8, strides=2), layers.UpSampling2D()]
    model = chain((16, 16, 1), *stack, _convolution(1, activation="sigmoid"))
    model.compile("adam", keras.losses.Dice(), metrics=[keras.metrics.BinaryIoU()])
    return Training(model, pixels(16, 1) / 255, labels(2, 16, 16, 1).astype("float32"))


def denoising_autoencoder():
    stack = [_convolution(16), layers.MaxPooling2D(padding="same")]
    stack += [_convolution(16), layers.MaxPooling2D(padding="same")]
    stack += [layers.Conv2DTranspose(16, 3, 2, "same", activation="relu") for _ in range(2)]
    model = chain((28, 28, 1), *stack, _convolution(1, activation="sigmoid"))
    model.compile("adam", BINARY)
    clean = pixels(28, 1) / 255
    return Training(model, clean + 0.2 * numbers(28, 28, 1), clean, validation_data=(clean, clean))


def super_resolution_at_any_size():
    small = keras.Input((None, None, 3))
    x = layers.UpSampling2D(interpolation="bilinear")(small)
    detail = through(x, _convolution(16, 5), layers.Conv2D(8, 1), layers.PReLU(shared_axes=[1, 2]))
    model = keras.Model(small, x + 0.1 * layers.Conv2D(3, 3, padding="same")(detail))
    rate = optimizers.schedules.PiecewiseConstantDecay([2], [1e-3, 5e-4])
    model.compile(optimizers.Adam(rate), "mae")
    return Training(model, tf_dataset(fractions(8, 8, 3), fractions(16, 16, 3)))


def image_generator():
    stack = [layers.Dense(4 * 4 * 16), layers.Reshape((4, 4, 16))]
    for filters in (16, 8):
        stack.append(layers.Conv2DTranspose(filters, 4, 2, "same", use_bias=False))
        stack += [layers.BatchNormalization(), layers.LeakyReLU(0.2)]
    model = chain((10,), *stack, _convolution(1, 5, activation="tanh"))
    model.compile(optimizers.Adam(2e-4, beta_1=0.5), "mse")
    return Training(model, numbers(10), fractions(16, 16, 1))


def siamese_network():
    stack = [layers.BatchNormalization(), layers.Conv2D(4, 5, activation="tanh")]
    stack += [layers.AveragePooling2D(2), layers.Flatten(), layers.Dense(10, "tanh")]
    tower, pair = chain((16, 16, 1), *stack), [keras.Input((16, 16, 1)) for _ in range(2)]
    squares = ops.sum(ops.square(tower(pair[0]) - tower(pair[1])), axis=1, keepdims=True)
    model = keras.Model(pair, layers.Dense(1, "sigmoid")(ops.sqrt(ops.maximum(squares, 1e-7))))
    model.compile("rmsprop", BINARY, metrics=["accuracy"])
    return Training(model, [pixels(16, 1), pixels(16, 1)], labels(2))


def classifier_with_a_bounding_box():
    photos = keras.Input((16, 16, 3))
    x = through(photos, _convolution(8), layers.MaxPooling2D(), layers.Flatten())
    heads = [layers.Dense(4, "softmax", name="kind")(x), layers.Dense(4, "sigmoid", name="box")(x)]
    model = keras.Model(photos, heads)
    model.compile("adam", [SPARSE, "huber"], [1, 5], metrics=[["accuracy"], ["mae"]])
    return Training(model, pixels(16) / 255, [labels(4), fractions(4)])


def video_classifier():
    frame = keras.Sequential([_convolution(8), layers.GlobalAveragePooling2D()])
    stack = [layers.TimeDistributed(frame), layers.GRU(8), layers.Dense(3, "softmax")]
    model = chain((4, 8, 8, 3), *stack)
    model.compile("adam", SPARSE, metrics=["accuracy"])
    return Training(model, fractions(4, 8, 8, 3), labels(3))


def scan_classifier():
    stack = [layers.Conv3D(8, 3, activation="relu"), layers.MaxPooling3D()]
    model = chain((8, 8, 8, 1), *stack, layers.GlobalAveragePooling3D(), layers.Dense(1, "sigmoid"))
    model.compile("adam", BINARY, metrics=["acc"])
    return Training(model, fractions(8, 8, 8, 1), labels(2))


def next_frame_predictor():
    model = chain((3, 8, 8, 1), layers.ConvLSTM2D(4, 3, padding="same"), layers.Conv2D(1, 1))
    model.compile("adam", "mse")
    return Training(model, fractions(3, 8, 8, 1), fractions(8, 8, 1))
