"""Recurrent layers and attention."""

# The lambdas put off importing Keras.
# ruff: noqa: PLW0108

import dataclasses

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


def flattened(*tensors):
    """Without their masks, so that the outputs of masked steps count."""
    flat = [L.Flatten()(x) for x in tensors]
    return L.Concatenate()(flat) if len(flat) > 1 else flat[0]


def recurrent_cases(kind):
    gates = {} if kind == "SimpleRNN" else {"recurrent_activation": "hard_sigmoid"}

    def cell(**options):
        return getattr(L, kind)(4, **options)

    def both(merge, **options):
        return L.Bidirectional(cell(**options), merge)

    def translate(make, **options):
        """The decoder's input has a mask, which Keras passes on but does not heed."""

        def wire(source, target):
            _, *state = make(return_state=True)(embedded(source))
            decoder = make(return_sequences=True, return_state=True, **options)
            steps, *state = decoder(embedded(target), initial_state=state)
            return flattened(steps, *state)

        return graph([(5,), (4,)], wire, "int32", padding=0)

    cases = {
        "state": translate(cell, go_backwards=True, dropout=0.2, recurrent_dropout=0.3),
        "both_ways_state": translate(lambda **options: both("sum", **options)),
        "last": between(SEQUENCE, cell),
        "plain": between(
            SEQUENCE, lambda: cell(use_bias=False, unroll=True, activation="softsign", **gates)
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


def heeding(tokens, start):
    """With a first state, only a mask that is passed by name counts."""
    state = L.LSTM(2, return_state=True)(embedded(start))[1:]
    mask = keras.ops.not_equal(tokens, 0)
    return L.LSTM(2)(embedded(tokens), initial_state=state, mask=mask)


SEQUENCES = {
    **recurrent_cases("GRU"),
    **recurrent_cases("LSTM"),
    **{
        name: case
        for name, case in recurrent_cases("SimpleRNN").items()
        if name.endswith(("state", "plain", "both_dropouts"))
    },
    "simplernn_relu": between(SEQUENCE, lambda: L.SimpleRNN(4, "relu")),
    "rnn_of_lstm_cell": masked(lambda: L.RNN(L.LSTMCell(3, dropout=0.2), go_backwards=True)),
    "rnn_of_frozen_cell": between(SEQUENCE, lambda: L.RNN(frozen(L.GRUCell(3)))),
    "lstm_given_state_and_mask": graph([(5,), (3,)], heeding, "int32", padding=0),
    "lstm_addition": stack(
        SEQUENCE,
        lambda: [L.LSTM(4), L.RepeatVector(3), L.LSTM(4, return_sequences=True), L.Dense(2)],
    ),
    "gru_given_state": graph([SEQUENCE, (2,)], lambda x, h: L.GRU(2)(x, initial_state=h)),
    "gru_both_ways_apart": graph(
        [SEQUENCE], lambda x: flattened(*L.Bidirectional(L.GRU(2, return_state=True), None)(x))
    ),
    "lstm_regularized": between(
        SEQUENCE,
        lambda: L.LSTM(
            3, kernel_regularizer="l1", recurrent_regularizer="l2", bias_regularizer="l2"
        ),
    ),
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


def heads(count=2, size=3, **options):
    return L.MultiHeadAttention(count, size, **options)


def grouped(**options):
    return L.GroupQueryAttention(3, 4, 2, **options)


def attending(make, shape=SEQUENCE, **arguments):
    """Self-attention between two trained layers."""

    def wire(x):
        x = L.Dense(shape[-1])(x)
        return L.Dense(2)(make()(x, x, **arguments))

    return graph([shape], wire)


def crossing(attend):
    """From one padded sequence to another. Some queries are masked, and so see no key."""
    return graph(
        [(5,), (4,)], lambda x, y: flattened(attend(embedded(x), embedded(y))), "int32", padding=0
    )


def with_pair_mask(shape, make=heads, **arguments):
    """The mask is an input, of which some rows are zeros."""

    def wire(x, y, mask):
        return make()(L.Dense(3)(x), L.Dense(2)(y), attention_mask=mask, **arguments)

    return graph([SEQUENCE, (4, 2), shape], wire, padding=0)


def frozen_attention(x):
    """Frozen once it is built: Keras would train the projections that it builds later."""
    x = L.Dense(3)(x)
    y = (layer := heads())(x, x)
    frozen(layer)
    return y


def transformer(tokens):
    """Attention takes the mask off its input, so only the first block and the pooling see one."""
    x = L.Embedding(9, 4, mask_zero=True)(tokens)
    for _ in range(2):
        x = L.LayerNormalization()(L.Add()([x, L.Dropout(0.1)(heads()(x, x))]))
        x = L.LayerNormalization()(L.Add()([x, L.Dense(4)(L.Dense(6, activation="gelu")(x))]))
    return L.Dense(2)(L.GlobalAveragePooling1D()(x))


ATTENTION = {
    "attention_self": attending(heads),
    "attention_options": attending(
        lambda: heads(3, 2, value_dim=4, use_bias=False, output_shape=(2, 3), use_gate=True)
    ),
    "attention_causal": attending(heads, use_causal_mask=True),
    "attention_window": attending(lambda: heads(sliding_window=2, dropout=0.3)),
    "attention_regularized": attending(
        lambda: heads(kernel_regularizer="l2", bias_regularizer="l1")
    ),
    "attention_frozen": graph([SEQUENCE], frozen_attention),
    "attention_image": attending(lambda: heads(dropout=0.2), (3, 2, 3)),
    "attention_along_rows": attending(lambda: heads(attention_axes=2, dropout=0.2), (3, 4, 2)),
    "attention_masked": crossing(lambda x, y: heads()(x, y, use_causal_mask=True)),
    "attention_masked_dropout": crossing(lambda x, y: heads(dropout=0.3)(query=x, value=y)),
    # Only the layer that Keras runs first finds the masks still there.
    "attention_both_ways": crossing(lambda x, y: flattened(heads()(x, y), heads()(y, x))),
    "attention_masked_key": graph(
        [(5,), (4,), (4,)],
        lambda x, y, z: L.Dense(2)(heads()(embedded(x), embedded(y), key=embedded(z))),
        "int32",
        padding=0,
    ),
    "attention_pair_mask": with_pair_mask((5, 4), use_causal_mask=True),
    "attention_computed_mask": graph(
        [(5,), (4,)],
        lambda x, y: heads()(
            embedded(x, mask_zero=False),
            embedded(y, mask_zero=False),
            attention_mask=keras.ops.not_equal(y, 0)[:, None, :],
        ),
        "int32",
        padding=0,
    ),
    "attention_mask_of_keys": with_pair_mask((1, 4), lambda: heads(dropout=0.2)),
    "attention_mask_of_heads": with_pair_mask((2, 5, 4)),
    "attention_grouped": attending(lambda: grouped(use_gate=True), use_causal_mask=True),
    "attention_grouped_masked": crossing(lambda x, y: grouped(dropout=0.2)(x, y)),
    "attention_dot": crossing(lambda x, y: L.Attention(dropout=0.2)([x, y], use_causal_mask=True)),
    "attention_dot_key": graph(
        [SEQUENCE, (4, 2)],
        lambda x, y: L.Attention(use_scale=True)([L.Dense(3)(x), y, L.Dense(3)(y)]),
    ),
    "attention_transformer": graph([(5,)], transformer, "int32", padding=0),
}

DIFFERENTIATED = SEQUENCES | ATTENTION

# Keras also rounds each layer's output to bfloat16, which the trainer does not.
CASES = DIFFERENTIATED | {
    f"{name}_bfloat16": dataclasses.replace(
        DIFFERENTIATED[name], policy="mixed_bfloat16", tolerance={"rtol": 0.02, "atol": 0.01}
    )
    for name in ("lstm_last", "gru_both_ways", "attention_causal")
}


def attention_after_dropout(x):
    x = L.Masking()(x)
    dropped = L.Dropout(0.5)(x)
    return L.Add()([x, heads()(dropped, dropped)])


# By the words that the refusal must hold.
REFUSED = {
    "after its Dropout": graph([SEQUENCE], attention_after_dropout, padding=0),
    "reset_after=False": lone(SEQUENCE, lambda: L.GRU(2, reset_after=False)),
    "StackedRNNCells": lone(SEQUENCE, lambda: L.RNN([L.GRUCell(2), L.GRUCell(2)])),
    "attention_axes": attending(lambda: heads(attention_axes=1), (3, 4, 2)),
    "return_attention_scores": graph(
        [SEQUENCE], lambda x: heads()(x, x, return_attention_scores=True)[0]
    ),
    "an attention_mask of shape": with_pair_mask((5, 1)),
    "an activity_regularizer": lone(
        SEQUENCE, lambda: L.TimeDistributed(L.Dense(2, activity_regularizer="l2"))
    ),
    "score_mode": graph([SEQUENCE], lambda x: L.Attention(score_mode="concat")([x, x])),
}
