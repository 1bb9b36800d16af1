"""Models of texts and time series."""

import keras
import numpy as np
from keras import callbacks, layers, ops, optimizers

from corpus.training import (
    BINARY,
    CATEGORICAL,
    EXAMPLES,
    SPARSE,
    Training,
    chain,
    from_logits,
    labels,
    numbers,
    one_hot,
    py_dataset,
    tf_dataset,
    through,
    tokens,
)

WORDS = 50


def _attend(x, source=None, **options):
    attention = layers.MultiHeadAttention(num_heads=2, key_dim=8)
    attended = attention(x, x if source is None else source, **options)
    return layers.LayerNormalization(epsilon=1e-6)(layers.Add()([x, layers.Dropout(0.1)(attended)]))


def _feed_forward(x):
    feed = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(x.shape[-1])])
    return layers.LayerNormalization(epsilon=1e-6)(layers.Add()([x, feed(x)]))


def bag_of_embeddings():
    stack = [layers.Embedding(WORDS, 16), layers.Dropout(0.2), layers.GlobalAveragePooling1D()]
    model = chain((12,), *stack, layers.Dense(1, "sigmoid"))
    model.compile("adam", BINARY, metrics=["accuracy"])
    return Training(model, tokens(WORDS, 12), labels(2))


def text_convnet():
    stack = [layers.Embedding(WORDS, 16), layers.Dropout(0.5)]
    stack += [layers.Conv1D(16, 7, strides=3, activation="relu") for _ in range(2)]
    stack += [layers.GlobalMaxPooling1D(), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")]
    model = chain((None,), *stack, dtype="int64")
    model.compile("adam", BINARY, metrics=["accuracy"])
    return Training(model, tf_dataset(tokens(WORDS, 60), labels(2)))


def classifier_of_raw_strings():
    texts = np.array([" ".join(f"w{word}" for word in text) for text in tokens(WORDS, 6)])
    vectorize = layers.TextVectorization(output_sequence_length=6)
    vectorize.adapt(texts)
    stack = [
        layers.Embedding(WORDS + 2, 8),
        layers.GlobalMaxPooling1D(),
        layers.Dense(1, "sigmoid"),
    ]
    model = chain((6,), *stack, dtype="int64")
    model.compile("adam", BINARY, metrics=["accuracy"])
    return Training(model, tf_dataset(texts, labels(2)).map(lambda x, y: (vectorize(x), y)))


def bidirectional_lstm():
    stack = [layers.Bidirectional(layers.LSTM(8, return_sequences=more)) for more in (True, False)]
    model = chain((None,), layers.Embedding(WORDS, 16), *stack, layers.Dense(1, "sigmoid"))
    model.compile("adam", BINARY, metrics=["accuracy"])
    validation = tokens(WORDS, 10, "pre"), labels(2)
    return Training(model, tokens(WORDS, 10, "pre"), labels(2), validation_data=validation)


def masked_tagger():
    lstm = layers.LSTM(8, return_sequences=True, recurrent_dropout=0.1)
    stack = [layers.Embedding(WORDS, 16, mask_zero=True), layers.SpatialDropout1D(0.1)]
    stack += [layers.Bidirectional(lstm), layers.TimeDistributed(layers.Dense(5, "softmax"))]
    model = chain((10,), *stack, dtype="int32")
    model.compile("adam", SPARSE, metrics=["accuracy"])
    return Training(model, tokens(WORDS, 10), labels(5, 10))


def character_language_model():
    model = chain((10, 20), layers.LSTM(16), layers.Dense(20, "softmax"))
    model.compile(optimizers.RMSprop(0.01), CATEGORICAL)
    return Training(model, one_hot(20, 10).astype(bool), one_hot(20).astype(bool))


def addition_by_sequence_to_sequence():
    stack = [layers.LSTM(16), layers.RepeatVector(4), layers.LSTM(16, return_sequences=True)]
    model = chain((7, 12), *stack, layers.Dense(12, "softmax"))
    model.compile("adam", CATEGORICAL, metrics=["accuracy"])
    return Training(model, one_hot(12, 7), one_hot(12, 4))


def lstm_translator():
    source, target = keras.Input((None, 15)), keras.Input((None, 18))
    _, *state = layers.LSTM(16, return_state=True)(source)
    decoder = layers.LSTM(16, return_sequences=True, return_state=True)
    decoded, _, _ = decoder(target, initial_state=state)
    model = keras.Model([source, target], layers.Dense(18, "softmax")(decoded))
    model.compile("rmsprop", CATEGORICAL, metrics=["accuracy"])

    def pairs():
        return tf_dataset((one_hot(15, 6), one_hot(18, 9)), one_hot(18, 9))

    # No loss can fall by this much, so it stops early, and goes back to the first epoch's weights.
    stop = callbacks.EarlyStopping(patience=2, min_delta=100, restore_best_weights=True)
    return Training(model, pairs(), validation_data=pairs(), epochs=9, callbacks=[stop])


def gru_translator_with_attention():
    source, target = keras.Input((8,), dtype="int32"), keras.Input((6,), dtype="int32")
    encoder = layers.Bidirectional(layers.GRU(8, return_sequences=True, return_state=True))
    encoded, *states = encoder(layers.Embedding(WORDS, 8, mask_zero=True)(source))
    words = layers.Embedding(WORDS, 8, mask_zero=True)(target)
    decoded = layers.GRU(16, return_sequences=True)(words, initial_state=layers.concatenate(states))
    both = layers.concatenate([decoded, layers.Attention()([decoded, encoded])])
    model = keras.Model([source, target], layers.Dense(WORDS)(both))
    model.compile(optimizers.Adam(clipnorm=1), from_logits())
    return Training(model, [tokens(WORDS, 8), tokens(WORDS, 6)], labels(WORDS, 6))


def transformer_classifier():
    text = keras.Input((12,), dtype="int32")
    x = _feed_forward(_attend(layers.Embedding(WORDS, 16, mask_zero=True)(text)))
    head = [layers.GlobalAveragePooling1D(), layers.Dropout(0.1), layers.Dense(2, "softmax")]
    model = keras.Model(text, through(x, *head))
    model.compile("adam", SPARSE, metrics=["accuracy"])
    saver = callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True)
    return Training(
        model,
        py_dataset(tokens(WORDS, 12), labels(2)),
        validation_data=(tokens(WORDS, 12), labels(2)),
        callbacks=[saver, callbacks.ReduceLROnPlateau()],
    )


def transformer_translator():
    inputs = {name: keras.Input((8,), dtype="int32", name=name) for name in ("source", "target")}
    source, target = (layers.Embedding(WORDS, 16, mask_zero=True)(x) for x in inputs.values())
    encoded = _feed_forward(_attend(source))
    decoded = _feed_forward(_attend(_attend(target, use_causal_mask=True), encoded))
    model = keras.Model(inputs, layers.Dense(WORDS, "softmax")(decoded))
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)
    model.compile("rmsprop", loss, metrics=["accuracy"])
    return Training(model, {name: tokens(WORDS, 8) for name in inputs}, tokens(WORDS, 8))


def miniature_gpt():
    text = keras.Input((10,), dtype="int32")
    # Keras works out the positions' vectors at once, so they enter the graph as a constant.
    x = layers.Embedding(WORDS, 16)(text) + layers.Embedding(10, 16)(ops.arange(10))
    x = _feed_forward(_attend(x, use_causal_mask=True))
    model = keras.Model(text, layers.Dense(WORDS)(x))
    model.compile(optimizers.AdamW(1e-3, global_clipnorm=1), from_logits())
    return Training(model, labels(WORDS, 10), labels(WORDS, 10))


def sentence_pair_matcher():
    pair = [keras.Input((8,), dtype="int32") for _ in range(2)]
    embed, encode = layers.Embedding(WORDS, 8, mask_zero=True), layers.LSTM(8)
    one, other = (encode(embed(text)) for text in pair)
    features = ops.concatenate([ops.abs(one - other), one * other], axis=-1)
    model = keras.Model(pair, layers.Dense(3, "softmax")(features))
    model.compile("nadam", SPARSE, metrics=["accuracy"])
    return Training(model, [tokens(WORDS, 8), tokens(WORDS, 8)], labels(3))


def time_series_transformer():
    x = series = keras.Input((20, 3))
    for _ in range(2):
        x = _attend(x)
        y = through(x, layers.Conv1D(4, 1, activation="relu"), layers.Conv1D(3, 1))
        x = layers.LayerNormalization(epsilon=1e-6)(y) + x
    x = layers.GlobalAveragePooling1D(data_format="channels_first")(x)
    model = keras.Model(series, through(x, layers.Dense(16, "relu"), layers.Dense(2, "softmax")))
    model.compile(optimizers.Adam(1e-4), SPARSE, metrics=["sparse_categorical_accuracy"])
    return Training(model, numbers(20, 3), labels(2), validation_split=0.2)


def time_series_convnet():
    stack = []
    for _ in range(3):
        stack += [layers.Conv1D(16, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    model = chain((30, 1), *stack, layers.GlobalAveragePooling1D(), layers.Dense(2, "softmax"))
    model.compile("adam", SPARSE, metrics=["sparse_categorical_accuracy"])
    return Training(model, numbers(30, 1), labels(2))


def anomaly_autoencoder():
    stack = [layers.Conv1D(filters, 7, 2, "same", activation="relu") for filters in (16, 8)]
    stack += [
        layers.Conv1DTranspose(filters, 7, 2, "same", activation="relu") for filters in (8, 16)
    ]
    model = chain((32, 1), *stack, layers.Conv1DTranspose(1, 7, padding="same"))
    model.compile("adam", "mse")
    series = numbers(32, 1)
    return Training(model, series, series, validation_split=0.1)


def wavenet():
    sound = keras.Input((24, 1))
    x = layers.Conv1D(8, 2, padding="causal")(sound)
    for rate in (1, 2, 4):
        both = layers.Conv1D(16, 2, padding="causal", dilation_rate=rate)(x)
        signal, gate = ops.split(both, 2, axis=-1)
        x += layers.Conv1D(8, 1)(ops.tanh(signal) * ops.sigmoid(gate))
    model = keras.Model(sound, layers.Dense(1)(x[:, -1, :]))
    model.compile("adam", keras.losses.Huber(), metrics=["mae"])
    return Training(model, numbers(24, 1), numbers(1))


def weather_forecaster():
    model = chain((12, 7), layers.LSTM(16), layers.Dense(1))
    model.compile("adam", "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    series = np.random.normal(size=(EXAMPLES + 20, 7)).astype("float32")
    windows = keras.utils.timeseries_dataset_from_array(series, series[12:, :1], 12, batch_size=10)
    return Training(model, windows)


def simple_rnn():
    stack = [layers.GRU(16, return_sequences=True), layers.SimpleRNN(8), layers.Dense(10)]
    model = chain((10, 5), *stack)
    model.compile("sgd", from_logits(), metrics=["accuracy"])
    return Training(model, numbers(10, 5), labels(10))
