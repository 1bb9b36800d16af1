"""Models of tables and of recommendations."""

import keras
from keras import layers, metrics, ops, optimizers, regularizers

from corpus.training import (
    BINARY,
    CATEGORICAL,
    SPARSE,
    Training,
    chain,
    fractions,
    labels,
    numbers,
    one_hot,
    tf_dataset,
    through,
    tokens,
)


def fuel_regression():
    features, standardize = 50 + 20 * numbers(9), layers.Normalization()
    standardize.adapt(features)
    hidden = [layers.Dense(32, "relu") for _ in range(2)]
    model = keras.Sequential([standardize, *hidden, layers.Dense(1)])
    model.compile(optimizers.Adam(1e-3), "mean_absolute_error", metrics=["mse"])
    return Training(model, features, 20 + numbers(), validation_split=0.2)


def imbalanced_fraud_classifier():
    stack = [layers.Dense(32, "relu"), layers.Dropout(0.3), layers.Dense(1, "sigmoid")]
    model = chain((30,), *stack)
    counts = [metrics.FalseNegatives(name="fn"), metrics.TruePositives(name="tp")]
    rates = [metrics.Precision(name="precision"), metrics.Recall(name="recall")]
    areas = [metrics.AUC(name="auc"), metrics.AUC(name="prc", curve="PR")]
    model.compile(optimizers.Adam(1e-2), BINARY, metrics=counts + rates + areas)
    return Training(
        model,
        numbers(30),
        (fractions(1) < 0.3).astype("uint8"),
        class_weight={0: 0.6, 1: 2.5},
        validation_data=(numbers(30), labels(2, 1)),
    )


def mlp_with_sample_weights():
    penalty = {"kernel_regularizer": regularizers.L1L2(1e-3, 1e-2), "bias_regularizer": "l2"}
    model = chain((20,), layers.Dense(32, "elu", **penalty), layers.Dense(5, "softmax"))
    model.compile("rmsprop", SPARSE, metrics=["accuracy"], weighted_metrics=["accuracy"])
    return Training(model, numbers(20), labels(5), sample_weight=2 * fractions())


def mlp_with_a_norm_constraint():
    hidden = layers.Dense(32, "relu", kernel_constraint=keras.constraints.MaxNorm(1))
    model = chain((20,), layers.Dropout(0.2), hidden, layers.Dense(1, "sigmoid"))
    model.compile(optimizers.SGD(0.1, 0.9), BINARY, metrics=["accuracy"])
    return Training(model, numbers(20), labels(2))


def sparse_autoencoder():
    code = layers.Dense(8, "relu", activity_regularizer=regularizers.L1(1e-2))
    encoder, decoder = chain((40,), code), chain((8,), layers.Dense(40, "sigmoid"))
    model = keras.Model(features := keras.Input((40,)), decoder(encoder(features)))
    model.compile("adam", BINARY)
    examples = fractions(40)
    return Training(model, examples, examples)


def ensemble():
    features = keras.Input((16,))
    members = [chain((16,), layers.Dense(8, "selu"), layers.Dense(3, "softmax")) for _ in range(3)]
    model = keras.Model(features, layers.average([member(features) for member in members]))
    model.compile("adamax", CATEGORICAL, metrics=["accuracy"])
    return Training(model, numbers(16), one_hot(3))


def ticket_router():
    title, body = (keras.Input((None,), name=name) for name in ("title", "body"))
    tags = keras.Input((12,), name="tags")
    texts = [through(text, layers.Embedding(50, 8), layers.LSTM(8)) for text in (title, body)]
    x = layers.concatenate([*texts, tags])
    outputs = {
        name: layers.Dense(units, name=name)(x)
        for name, units in (("priority", 1), ("department", 4))
    }
    model = keras.Model([title, body, tags], outputs)
    losses = {
        "priority": keras.losses.BinaryCrossentropy(from_logits=True),
        "department": keras.losses.CategoricalCrossentropy(from_logits=True),
    }
    model.compile(optimizers.RMSprop(1e-3), losses, {"priority": 1.0, "department": 0.2})
    inputs = {"title": tokens(50, 5), "body": tokens(50, 11), "tags": fractions(12).round()}
    return Training(model, inputs, {"priority": fractions(1), "department": labels(2, 4)})


def deep_and_cross():
    inputs = {"age": keras.Input((), name="age"), "job": keras.Input((), dtype="int32", name="job")}
    age = ops.expand_dims(inputs["age"], -1)
    cross = first = layers.concatenate([age, layers.Embedding(9, 3)(inputs["job"])])
    for _ in range(2):
        cross = first * layers.Dense(4)(cross) + cross
    deep = through(first, layers.Dense(16), layers.BatchNormalization(), layers.ReLU())
    model = keras.Model(inputs, layers.Dense(7, "softmax")(layers.concatenate([cross, deep])))
    model.compile("adam", SPARSE, metrics=[metrics.SparseCategoricalAccuracy()])
    return Training(model, tf_dataset({"age": numbers(), "job": labels(9)}, labels(7)))


def one_hot_encoded_columns():
    kind, size = keras.Input((1,), dtype="int32"), keras.Input((2,))
    x = layers.concatenate([layers.CategoryEncoding(6, "one_hot")(kind), size])
    model = keras.Model(
        [kind, size], through(x, layers.Dense(8, "relu"), layers.Dense(1, "sigmoid"))
    )
    model.compile("adam", BINARY, metrics=["accuracy"])
    return Training(model, [labels(6, 1), numbers(2)], labels(2))


def matrix_factorization():
    pair = [keras.Input((1,), dtype="int32") for _ in range(2)]
    penalty = regularizers.L2(1e-3)
    vectors = [
        layers.Flatten()(layers.Embedding(30, 8, "he_normal", penalty)(index)) for index in pair
    ]
    biases = [layers.Flatten()(layers.Embedding(30, 1)(index)) for index in pair]
    model = keras.Model(pair, ops.sigmoid(layers.add([layers.Dot(1)(vectors), *biases])))
    model.compile(optimizers.Adagrad(0.1), BINARY)
    return Training(model, [labels(30, 1), labels(30, 1)], fractions())


def word2vec():
    word, context = keras.Input((), dtype="int32"), keras.Input((5,), dtype="int32")
    vectors = [layers.Embedding(40, 8)(indices) for indices in (word, context)]
    model = keras.Model([word, context], ops.einsum("be,bce->bc", *vectors))
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return Training(model, [labels(40), labels(40, 5)], one_hot(5))
