"""What compile() decides: losses, metrics and optimizers."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

from dataclasses import replace

from case_makers import (
    SEQUENCE,
    Case,
    L,
    dense,
    graph,
    keras,
    lone,
    losses,
    masked,
    optimizers,
    stack,
)


def scored(units, activation, loss, metrics=(), shape=(4,), **options):
    return stack(shape, lambda: [L.Dense(units, activation)], loss=loss, metrics=metrics, **options)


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


def uniform(low, high):
    return lambda rng, shapes: [rng.uniform(low, high, shape).astype("float32") for shape in shapes]


def among(*values, drop_last=False):
    def draw(rng, shapes):
        shapes = [shape[:-1] if drop_last else shape for shape in shapes]
        return [rng.choice(values, shape).astype("float32") for shape in shapes]

    return draw


def sparse(**options):
    return lambda: losses.SparseCategoricalCrossentropy(**options)


def saturated(head, loss, backend="tensorflow", **options):
    """Many of its probabilities are below what Keras clips them to."""
    return stack(
        SEQUENCE,
        lambda: [L.Dense(6), L.Rescaling(12), head()],
        loss=loss,
        optimizer=lambda: optimizers.SGD(0.01),
        backend=backend,
        **options,
    )


LOSSES |= {
    "huber": scored(3, None, "huber", ["mape", "msle", "log_cosh_error", "RootMeanSquaredError"]),
    "percentage": scored(
        2, None, "mape", targets=uniform(20, 90), optimizer=lambda: optimizers.SGD(0.1)
    ),
    "squared_log": scored(3, "softplus", "msle", ["poisson"], targets=uniform(-1, 3)),
    "log_cosh": scored(2, None, lambda: losses.LogCosh(), ["cosine_similarity", "hinge"]),
    "poisson": scored(2, "exponential", "poisson", targets=uniform(0, 3)),
    "divergence": scored(4, "softmax", "kld", ["kl_divergence"], targets=uniform(-0.1, 0.6)),
    "hinge_of_0_and_1": scored(2, None, "hinge", ["squared_hinge"], targets=among(0, 1)),
    "hinge_with_three_values": scored(2, None, "squared_hinge", targets=among(-1, 0, 1)),
    "cosine": scored(3, None, "cosine_similarity", lambda: [losses.cosine_similarity]),
    "focal": scored(2, "sigmoid", "binary_focal_crossentropy"),
    "focal_logits": scored(
        2,
        None,
        lambda: losses.BinaryFocalCrossentropy(True, 0.3, 1.5, True, label_smoothing=0.1),
    ),
    "summed": masked(lambda: L.Dense(2), loss=lambda: losses.Huber(reduction="sum")),
    "crossentropy_by_shape": scored(3, "softmax", "ce", targets=among(0, 1, 2, drop_last=True)),
    "ignored_class": masked(
        lambda: L.Dense(4, "softmax"), loss=sparse(ignore_class=0), metrics=["accuracy"]
    ),
    "ignored_label_out_of_range": scored(
        3,
        None,
        sparse(from_logits=True, ignore_class=-1),
        ["accuracy"],
        SEQUENCE,
        targets=among(-1, 0, 1, 2, drop_last=True),
    ),
    "targets_without_last_axis": scored(
        1,
        "sigmoid",
        lambda: losses.BinaryCrossentropy(reduction="sum"),
        ["accuracy", "auc"],
        SEQUENCE,
        targets=among(0, 1, drop_last=True),
        sample_weights=((),),
    ),
}

MISMATCHED = {
    "softmax_as_logits": scored(4, "softmax", sparse(from_logits=True), ["accuracy"]),
    "sigmoid_as_logits": scored(1, "sigmoid", lambda: losses.BinaryCrossentropy(True), ["acc"]),
    "sigmoid_of_classes": scored(4, "sigmoid", "categorical_crossentropy", ["accuracy", "bce"]),
    "softmax_of_bits": scored(2, "softmax", "binary_crossentropy", ["accuracy"]),
    "softmax_of_one_bit": scored(1, "softmax", "binary_crossentropy", ["accuracy"]),
    "linear_of_classes": stack(
        (4,),
        lambda: [L.Dense(4), L.Rescaling(0.3, 0.8)],
        loss=SPARSE,
        optimizer=lambda: optimizers.SGD(0.05),
    ),
    "saturated_softmax": saturated(lambda: L.Softmax(), SPARSE),
    "saturated_distributed": saturated(lambda: L.TimeDistributed(L.Softmax()), SPARSE),
    "saturated_one_hot": saturated(
        lambda: L.TimeDistributed(L.Softmax()), "categorical_crossentropy"
    ),
}
BACKENDS = {
    f"{name}_on_{backend}": replace(MISMATCHED[name], backend=backend)
    for backend in ("jax", "torch")
    for name in (
        "softmax_as_logits",
        "sigmoid_of_classes",
        "linear_of_classes",
        "saturated_softmax",
    )
}


def counts():
    m = keras.metrics
    return [
        *("auc", "precision", "recall", "true_positives", "false_negatives"),
        m.TrueNegatives(0.3),
        m.FalsePositives([0.6]),
        m.Precision(top_k=2, name="precision"),
        m.Recall(0.4, class_id=1, name="precision"),
        m.AUC(9, "PR"),
        m.AUC(7, "PR", "minoring", from_logits=True),
        m.AUC(summation_method="majoring", thresholds=[0.7, 0.2, 0.45]),
        m.AUC(thresholds=[0.25, 0.5, 0.75], label_weights=[1.0, 2.0, 0.5]),
        m.AUC(11, multi_label=True, label_weights=[1.0, 2.0, 0.5]),
        m.AUC(curve="PR", thresholds=[0.4, 0.5], multi_label=True),
    ]


def weighted(*metrics):
    return {"weighted_metrics": list(metrics)}


METRICS = {
    "confusion": scored(3, "sigmoid", "binary_crossentropy", counts),
    "confusion_weighted": scored(
        3,
        "sigmoid",
        "binary_crossentropy",
        sample_weights=((),),
        options={"weighted_metrics": counts},
    ),
    "masks_that_metrics_pass_over": masked(
        lambda: L.Dense(2, "sigmoid"),
        loss="binary_crossentropy",
        metrics=["recall", "root_mean_squared_error", "mae"],
    ),
    "top_k": scored(
        7,
        "softmax",
        "categorical_crossentropy",
        lambda: [
            "top_k_categorical_accuracy",
            keras.metrics.TopKCategoricalAccuracy(2, name="two"),
        ],
    ),
    "sparse_top_k": masked(
        lambda: L.Dense(5, "softmax"),
        loss=SPARSE,
        metrics=lambda: [keras.metrics.SparseTopKCategoricalAccuracy(2), "accuracy", "acc"],
    ),
    "errors_from_labels": scored(
        3,
        "softmax",
        SPARSE,
        ["mae", "accuracy"],
        targets=lambda rng, shapes: [rng.integers(0, 3, (shapes[0][0], 1))],
    ),
    "sparse_metric_of_one_column": scored(
        1, "sigmoid", "binary_crossentropy", ["sparse_categorical_accuracy"]
    ),
}

WEIGHTED = {
    "weighted_examples": scored(
        3, "softmax", SPARSE, ["accuracy"], sample_weights=((),), options=weighted("accuracy")
    ),
    "weighted_steps": masked(
        lambda: L.Dense(2), sample_weights=((5,),), options=weighted("mae", "RootMeanSquaredError")
    ),
    "weighted_sequences": masked(
        lambda: L.Dense(2), sample_weights=((1,),), options=weighted("mae")
    ),
    "mean_over_weights": masked(
        lambda: L.Dense(2),
        loss=lambda: losses.MeanSquaredError("mean_with_sample_weight"),
        sample_weights=((5,),),
    ),
}


def penalty(l1=0.02, l2=0.05):
    return keras.regularizers.L1L2(l1, l2)


REGULARIZED = {
    "penalized_weights": masked(
        lambda: L.Dense(2, kernel_regularizer=penalty(), bias_regularizer="l1"),
        optimizer=lambda: optimizers.SGD(0.3, global_clipnorm=0.3),
    ),
    "penalized_table": stack(
        (3,),
        lambda: [L.Embedding(150, 2, embeddings_regularizer="l2"), L.Flatten(), L.Dense(2)],
        "int32",
    ),
    "penalized_activity": stack(
        SEQUENCE,
        lambda: [
            L.Dense(3, "relu", activity_regularizer=penalty()),
            L.TimeDistributed(L.Dense(3), activity_regularizer=penalty()),
            L.Dense(3, "softmax", activity_regularizer=penalty(0, 0.2)),
        ],
        loss=SPARSE,
    ),
    "penalized_under_a_mask": masked(
        lambda: L.Dense(2, activity_regularizer=penalty(), kernel_regularizer="l2")
    ),
    "penalized_sum": lone(
        (4,),
        lambda: L.Dense(2, activity_regularizer=penalty(), kernel_regularizer=penalty()),
        loss=lambda: losses.Huber(reduction="sum"),
    ),
}


def forked(arrange=list, **options):
    """Its outputs are a class, a sequence and a bit, named "c", "s" and "b"."""

    def wire(x):
        shared = L.Dense(3, "tanh")(x)
        flat = L.Flatten()(shared)
        kind = L.Dense(4, "softmax", name="c", kernel_regularizer=penalty())(flat)
        return arrange([kind, L.Dense(2, name="s")(shared), L.Dense(1, "sigmoid", name="b")(flat)])

    return graph([SEQUENCE], wire, **options)


def keyed(outputs):
    return dict(zip("zxy", outputs, strict=True))


def two_masks(x, y):
    head = L.Dense(2)
    return [head(L.Masking()(x)), L.Dense(1, name="other")(head(L.Masking()(y)))]


def from_a_dictionary():
    inputs = {
        "wide": keras.Input((4,), name="wide"),
        "deep": keras.Input((2,), dtype="bool", name="deep"),
    }
    return keras.Model(
        inputs, L.Dense(2)(L.Concatenate()([inputs["wide"], L.Dense(2)(inputs["deep"])]))
    )


THREE_LOSSES = [SPARSE, "mse", "binary_crossentropy"]
OUTPUTS = {
    "outputs_in_a_list": forked(
        loss=THREE_LOSSES,
        metrics=[["accuracy"], ["mae", "mse"], "auc"],
        options={"loss_weights": [0.5, 2.0, 1.5], "weighted_metrics": {"c": ["accuracy"]}},
        sample_weights=((), (5,), (1,)),
    ),
    "outputs_by_name": forked(
        loss=dict(zip("csb", THREE_LOSSES, strict=True)),
        metrics={"b": "accuracy"},
        options={"loss_weights": {"b": 3.0, "c": 0.2, "s": 1.0}},
    ),
    "outputs_in_a_dictionary": forked(
        keyed,
        loss=keyed(THREE_LOSSES),
        metrics={"z": ["accuracy"], "x": ["mae"]},
        options={"loss_weights": [0.3, 2.0, 1.0]},
    ),
    "outputs_with_one_loss": forked(loss="mae", sample_weights=((1,),)),
    "output_without_a_loss": forked(
        loss=[None, "mse", "binary_crossentropy"],
        metrics={"c": ["mae"]},
        optimizer=lambda: optimizers.Adam(0.05),
    ),
    "outputs_summed_and_not": forked(loss=lambda: [sparse(reduction="sum")(), "mse", "mae"]),
    "outputs_under_two_masks": graph([SEQUENCE, SEQUENCE], two_masks, padding=0),
    "one_weighted_loss": dense(options={"loss_weights": 0.3}),
    "inputs_in_a_dictionary": Case(from_a_dictionary),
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
    "nadam": optimized("Nadam", beta_1=0.8, weight_decay=0.1),
    "adamax": optimized("Adamax", beta_2=0.9),
    "adadelta": optimized("Adadelta", learning_rate=1.0, rho=0.8, epsilon=1e-3),
    "lion": optimized("Lion", beta_2=0.7),
}
BACKENDS |= {
    f"{name}_on_torch": replace(OPTIMIZERS[name], backend="torch")
    for name in ("sgd_nesterov", "adam_amsgrad", "adamw", "rmsprop_everything", "nadam", "adadelta")
} | {
    f"{name}_on_jax": replace((LOSSES | OPTIMIZERS)[name], backend="jax")
    for name in ("adamw", "sparse_masked")
}


def scheduled(name, *arguments, **options):
    def optimizer():
        schedule = getattr(optimizers.schedules, name)(*arguments, **options)
        return optimizers.Nadam(schedule, weight_decay=0.1)

    return dense(optimizer=optimizer)


SCHEDULES = {
    "schedule_exponential": scheduled("ExponentialDecay", 0.1, 2, 0.5),
    "schedule_inverse_time": scheduled("InverseTimeDecay", 0.1, 2, 0.5, staircase=True),
    "schedule_piecewise": scheduled("PiecewiseConstantDecay", [0, 2], [0.1, 0.02, 0.05]),
    "schedule_polynomial": scheduled("PolynomialDecay", 0.1, 2, 0.01, power=2.0),
    "schedule_cycle": scheduled("PolynomialDecay", 0.1, 2, 0.01, cycle=True),
    "schedule_cosine": scheduled("CosineDecay", 0.1, 2, alpha=0.2, warmup_steps=5),
    "schedule_warmup": scheduled("CosineDecay", 0.01, 3, warmup_target=0.1, warmup_steps=2),
    "schedule_restarts": scheduled("CosineDecayRestarts", 0.1, 1, m_mul=0.8, alpha=0.1),
    "schedule_even_restarts": scheduled("CosineDecayRestarts", 0.1, 2, t_mul=1.0),
}

DIFFERENTIATED = LOSSES | WEIGHTED | REGULARIZED | OUTPUTS
CASES = DIFFERENTIATED | MISMATCHED | METRICS | OPTIMIZERS | SCHEDULES | BACKENDS

# By the words that the refusal must hold.
REFUSED = {
    "bias_constraint=NonNeg": lone((4,), lambda: L.Dense(2, bias_constraint="non_neg")),
    "the loss dice": dense(loss="dice"),
    "reduction=None": dense(loss=lambda: losses.MeanSquaredError(None)),
    "the metric F1Score": dense(metrics=lambda: [keras.metrics.F1Score()]),
    "thresholds=(0.2, 0.6)": dense(metrics=lambda: [keras.metrics.Recall([0.2, 0.6])]),
    "the metric auc with the class numbers": dense(loss=SPARSE, metrics=["auc"]),
    "sample weights of shape ()": lone(SEQUENCE, lambda: L.Dense(2), sample_weights=((),)),
    "from_logits=True after the softmax": stack(
        (4,), lambda: [L.Dense(3, "softmax"), L.Dropout(0.1)], loss=sparse(from_logits=True)
    ),
    "which no loss reaches": forked(loss=[SPARSE, "mse", None], optimizer="adamw"),
    "outputs in nested lists": forked(lambda outputs: [outputs[0], outputs[1:]]),
    "the Ftrl optimizer": dense(optimizer="ftrl"),
    "the learning-rate schedule": dense(optimizer=lambda: optimizers.SGD(losses.get)),
    "use_ema=True": dense(optimizer=lambda: optimizers.Adam(use_ema=True)),
    "gradient_accumulation_steps=2": dense(
        optimizer=lambda: optimizers.SGD(gradient_accumulation_steps=2)
    ),
}
