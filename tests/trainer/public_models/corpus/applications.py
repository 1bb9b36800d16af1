"""`keras.applications`, without their published weights.

From Keras's initial weights, each BatchNormalization before a ReLU enlarges an error, and after
six steps of ResNet50 Keras no longer agrees with itself in a single digit. So these networks start
with fewer of their ReLUs off, and take the small learning rates of fine-tuning.
"""

import keras
from keras import applications, callbacks, layers, optimizers

from corpus.training import (
    BINARY,
    CATEGORICAL,
    SPARSE,
    Training,
    chain,
    labels,
    one_hot,
    pixels,
    py_dataset,
    tf_dataset,
    through,
    torch_loader,
)


def _classifier(application, side, optimizer=None, loss=SPARSE, metrics=("accuracy",), **options):
    model = application(weights=None, input_shape=(side, side, 3), classes=10, **options)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.beta.assign_add(1)
    model.compile(optimizer or optimizers.SGD(1e-5, momentum=0.9), loss, metrics=list(metrics))
    return model


def _scaled(side):
    return pixels(side) / 127.5 - 1


def _on_arrays(application, side, **options):
    return Training(_classifier(application, side, **options), _scaled(side), labels(10), epochs=1)


def resnet50():
    top = keras.metrics.SparseTopKCategoricalAccuracy(5)
    model = _classifier(applications.ResNet50, 64, metrics=("accuracy", top))
    slower = callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5**epoch)
    return Training(model, tf_dataset(_scaled(64), labels(10)), callbacks=[slower])


def mobilenet_v2():
    model = _classifier(applications.MobileNetV2, 64)
    saver = callbacks.ModelCheckpoint("mobilenet_{epoch}.keras")
    return Training(model, torch_loader(_scaled(64), labels(10)), callbacks=[saver])


def efficientnet_b0():
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    model = _classifier(applications.EfficientNetB0, 64, optimizers.Adam(1e-5), loss)
    return Training(
        model,
        tf_dataset(pixels(64), one_hot(10)),
        validation_data=tf_dataset(pixels(64), one_hot(10)),
        callbacks=[callbacks.EarlyStopping(patience=3)],
    )


def densenet121():
    optimizer = optimizers.SGD(1e-5, momentum=0.9, nesterov=True)
    model = _classifier(applications.DenseNet121, 48, optimizer)
    log = callbacks.CSVLogger("log.csv")
    return Training(model, py_dataset(_scaled(48), labels(10)), callbacks=[log])


def xception():
    model = _classifier(applications.Xception, 71, optimizers.SGD(1e-5, momentum=0.9))
    guard = callbacks.TerminateOnNaN()
    return Training(model, tf_dataset(_scaled(71), labels(10)), callbacks=[guard])


def vgg16():
    optimizer = optimizers.SGD(1e-3, momentum=0.9, weight_decay=5e-4)
    model = _classifier(applications.VGG16, 32, optimizer, CATEGORICAL)
    # No loss can fall by this much, so the rate drops after the second epoch.
    slower = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=100)
    return Training(model, py_dataset(pixels(32) - 120, one_hot(10)), epochs=3, callbacks=[slower])


def resnet50_v2():
    return _on_arrays(applications.ResNet50V2, 64)


def mobilenet():
    return _on_arrays(applications.MobileNet, 64, alpha=0.5)


def mobilenet_v3_small():
    model = _classifier(applications.MobileNetV3Small, 64, optimizers.SGD(1e-4, momentum=0.9))
    return Training(model, pixels(64), labels(10), epochs=1)


def efficientnet_v2_b0():
    model = _classifier(applications.EfficientNetV2B0, 64, optimizers.RMSprop(1e-5))
    return Training(model, pixels(64), labels(10), epochs=1)


def inception_v3():
    return _on_arrays(applications.InceptionV3, 107)


def nasnet_mobile():
    return _on_arrays(applications.NASNetMobile, 64)


def convnext_tiny():
    return _on_arrays(applications.ConvNeXtTiny, 32, optimizer=optimizers.AdamW(1e-5))


def frozen_base_with_a_new_head():
    base = applications.MobileNet((64, 64, 3), alpha=0.25, weights=None, include_top=False)
    base.trainable = False
    photos = keras.Input((64, 64, 3))
    x = base(layers.Rescaling(1 / 127.5, offset=-1)(photos), training=False)
    x = through(x, layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(1))
    model = keras.Model(photos, x)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(optimizers.Adam(), loss, metrics=[keras.metrics.BinaryAccuracy(threshold=0.0)])
    return Training(model, pixels(64), labels(2), validation_split=1 / 3)


def fine_tuned_last_block():
    base = applications.VGG16(weights=None, include_top=False, input_shape=(32, 32, 3))
    for layer in base.layers:
        layer.trainable = layer.name.startswith("block5")
    head = [layers.Dense(64, "relu"), layers.Dropout(0.5), layers.Dense(1, "sigmoid")]
    model = chain((32, 32, 3), base, layers.Flatten(), *head)
    model.compile(optimizers.RMSprop(1e-5), BINARY, metrics=["accuracy"])
    return Training(model, pixels(32) - 120, labels(2))
