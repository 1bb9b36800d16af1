"""A call of `fit`, and random data for one. The data follows from NumPy's global seed."""

import keras
import numpy as np

EXAMPLES, BATCH = 24, 8
SPARSE, CATEGORICAL = "sparse_categorical_crossentropy", "categorical_crossentropy"
BINARY = "binary_crossentropy"


class Training:
    def __init__(self, model, x, y=None, **options):
        self.model, self.x, self.y = model, x, y
        batching = {} if y is None else {"batch_size": BATCH}
        self.options = {"epochs": 2, "shuffle": False, "verbose": 0} | batching | options


def chain(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def through(x, *stack):
    for layer in stack:
        x = layer(x)
    return x


def from_logits():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def numbers(*shape):
    return np.random.normal(size=(EXAMPLES, *shape)).astype("float32")


def fractions(*shape):
    return np.random.random((EXAMPLES, *shape)).astype("float32")


def pixels(side, channels=3):
    """From 0 to 255. Each picture has a tint and a contrast of its own, as photographs do."""
    tint, contrast = fractions(1, 1, channels), fractions(1, 1, 1)
    return np.round(255 * (contrast * fractions(side, side, channels) + (1 - contrast) * tint))


def labels(classes, *shape):
    return np.random.randint(classes, size=(EXAMPLES, *shape))


def one_hot(classes, *shape):
    return np.eye(classes, dtype="float32")[labels(classes, *shape)]


def tokens(vocabulary, length, padding="post"):
    """Texts of different lengths, padded with 0."""
    sizes = np.random.randint(2, length + 1, EXAMPLES)
    texts = [np.random.randint(1, vocabulary, size) for size in sizes]
    return keras.utils.pad_sequences(texts, length, padding=padding)


def tf_dataset(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH).prefetch(2)


def torch_loader(*arrays):
    import torch

    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays))
    return torch.utils.data.DataLoader(dataset, BATCH)


def py_dataset(*arrays):
    # A local class travels to the job by value, as one in a user's script does.
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return EXAMPLES // BATCH

        def __getitem__(self, index):
            part = slice(index * BATCH, (index + 1) * BATCH)
            return keras.tree.map_structure(lambda array: array[part], arrays)

    return Batches()
