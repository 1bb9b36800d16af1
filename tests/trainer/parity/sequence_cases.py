"""Recurrent layers and attention."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

from case_makers import (
    SEQUENCE,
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


def recurrent_cases(kind):
    def cell(**options):
        return getattr(L, kind)(4, **options)

    def both(merge, **options):
        return L.Bidirectional(cell(**options), merge)

    cases = {
        "last": between(SEQUENCE, cell),
        "plain": between(
            SEQUENCE,
            lambda: cell(
                use_bias=False,
                unroll=True,
                activation="softsign",
                recurrent_activation="hard_sigmoid",
            ),
        ),
        "masked_last": masked(lambda: cell(go_backwards=True)),
        # Flatten drops the mask, so that the outputs of masked steps count.
        "masked_steps": masked(lambda: cell(return_sequences=True), lambda: L.Flatten()),
        "masked_backwards": masked(
            lambda: cell(return_sequences=True, go_backwards=True, zero_output_for_mask=True),
            lambda: L.Flatten(),
        ),
        "both_ways": masked(lambda: both("concat", return_sequences=True), lambda: L.Flatten()),
        "both_ways_last": masked(lambda: both("mul" if kind == "GRU" else "sum")),
        "input_dropout": masked(lambda: cell(dropout=0.3)),
        "both_dropouts": masked(
            lambda: both("ave", dropout=0.3, recurrent_dropout=0.4, return_sequences=True)
        ),
    }
    return {f"{kind.lower()}_{name}": case for name, case in cases.items()}


SEQUENCES = {
    **recurrent_cases("GRU"),
    **recurrent_cases("LSTM"),
    "gru_frozen": between(SEQUENCE, lambda: frozen(L.GRU(3))),
    "gru_shared": graph([SEQUENCE, (3, 3)], lambda x, y: twice(L.GRU(2), x, y)),
    "tagger": stack(
        SEQUENCE,
        lambda: [
            L.Masking(),
            L.Bidirectional(L.GRU(4, return_sequences=True, recurrent_dropout=0.25)),
            L.TimeDistributed(L.Dense(3, activation="softmax")),
        ],
        loss="categorical_crossentropy",
        optimizer=lambda: optimizers.RMSprop(0.003),
        metrics=["categorical_accuracy"],
        padding=0,
    ),
    "time_distributed_model": stack(
        (3, 5, 4, 1),
        lambda: [
            L.TimeDistributed(keras.Sequential([L.Conv2D(2, 2), L.MaxPooling2D(), L.Flatten()])),
            L.LSTM(2),
        ],
    ),
    "time_distributed_gru": stack((2, 3, 3), lambda: [L.TimeDistributed(L.GRU(2))]),
}

DIFFERENTIATED = CASES = SEQUENCES

# By the words that the refusal must hold.
REFUSED = {
    "the SimpleRNN layer": lone(SEQUENCE, lambda: L.SimpleRNN(2)),
    "reset_after=False": lone(SEQUENCE, lambda: L.GRU(2, reset_after=False)),
    "initial_state": graph([SEQUENCE, (2,)], lambda x, h: L.GRU(2)(x, initial_state=[h])),
    "a mask other than": graph(
        [(5,), (5,)], lambda x, y: L.GRU(2)(embedded(x), mask=keras.ops.not_equal(y, 0)), "int32"
    ),
}
