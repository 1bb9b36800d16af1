"""What compile() decides: losses, metrics and optimizers."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

from case_makers import SEQUENCE, L, dense, graph, keras, lone, losses, masked, optimizers, stack


def scored(units, activation, loss, metrics=(), shape=(4,)):
    return stack(shape, lambda: [L.Dense(units, activation)], loss=loss, metrics=metrics)


def renormalized(loss):
    """Probabilities that do not come straight from a softmax or a sigmoid."""
    return stack((4,), lambda: [L.Dense(3, "sigmoid"), L.Rescaling(0.8, 0.1)], loss=loss)


SPARSE = "sparse_categorical_crossentropy"
LOSSES = {
    "mse": scored(3, None, lambda: losses.MeanSquaredError(), ["mae", "mse"], SEQUENCE),
    "mae": scored(1, None, lambda: losses.mean_absolute_error, ["mean_squared_error"]),
    "binary": scored(1, "sigmoid", "binary_crossentropy", ["accuracy"]),
    "binary_logits": scored(
        3,
        None,
        lambda: losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2),
        lambda: [keras.metrics.BinaryAccuracy(threshold=0.1)],
    ),
    "binary_probabilities": renormalized("binary_crossentropy"),
    "categorical": scored(3, "softmax", "categorical_crossentropy", ["acc", "mse"]),
    "categorical_logits": scored(
        3, None, lambda: losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    ),
    "categorical_probabilities": renormalized("categorical_crossentropy"),
    "sparse": scored(5, "softmax", SPARSE, ["accuracy", SPARSE]),
    "sparse_logits": scored(
        4, None, lambda: losses.SparseCategoricalCrossentropy(from_logits=True), (), SEQUENCE
    ),
    "sparse_probabilities": renormalized(SPARSE),
    "sparse_masked": masked(lambda: L.Dense(4, "softmax"), loss=SPARSE, metrics=["accuracy"]),
}


def optimized(name, **options):
    """The table is large enough for its gradient to be sparse where the optimizer allows it."""

    def wire(x, y):
        table = L.Embedding(150, 2)
        return L.Dense(2)(L.Dense(3, "tanh")(L.Flatten()(L.Concatenate(1)([table(x), table(y)]))))

    return graph(
        [(3,), (2,)],
        wire,
        "int32",
        optimizer=lambda: getattr(optimizers, name)(**{"learning_rate": 0.05} | options),
        indices=40,
    )


OPTIMIZERS = {
    "sgd": optimized("SGD"),
    "sgd_momentum": optimized("SGD", momentum=0.8),
    "sgd_nesterov": optimized("SGD", momentum=0.8, nesterov=True),
    "sgd_decay": optimized("SGD", weight_decay=0.3),
    "adam": optimized("Adam"),
    "adam_amsgrad": optimized("Adam", amsgrad=True, beta_1=0.6, beta_2=0.5, epsilon=0.01),
    "adamw": optimized("AdamW", weight_decay=0.2),
    "rmsprop": optimized("RMSprop", rho=0.7, epsilon=0.01),
    "rmsprop_centered": optimized("RMSprop", centered=True),
    "rmsprop_everything": optimized("RMSprop", centered=True, momentum=0.5, epsilon=1e-4),
    "adagrad": optimized("Adagrad"),
    "adagrad_one_lookup": stack(
        (4,),
        lambda: [L.Embedding(150, 3), L.GlobalAveragePooling1D(), L.Dense(3, "softmax")],
        "int32",
        loss=SPARSE,
        optimizer=lambda: optimizers.Adagrad(0.3),
        indices=40,
    ),
    "adagrad_decay": optimized(
        "Adagrad", initial_accumulator_value=0.01, epsilon=0.01, weight_decay=0.1
    ),
    "clip_value": optimized("SGD", learning_rate=1.0, clipvalue=0.03),
    "clip_norm": optimized("Adagrad", learning_rate=0.3, clipnorm=0.2),
    "clip_global_norm": optimized("SGD", learning_rate=1.0, global_clipnorm=0.2),
    "clip_global_norm_dense": optimized("Adam", global_clipnorm=0.2),
}


DIFFERENTIATED = LOSSES
CASES = LOSSES | OPTIMIZERS

# By the words that the refusal must hold.
REFUSED = {
    "bias_constraint=NonNeg": lone((4,), lambda: L.Dense(2, bias_constraint="non_neg")),
    "use_ema=True": dense(optimizer=lambda: optimizers.Adam(use_ema=True)),
    "gradient_accumulation_steps=2": dense(
        optimizer=lambda: optimizers.SGD(gradient_accumulation_steps=2)
    ),
}
