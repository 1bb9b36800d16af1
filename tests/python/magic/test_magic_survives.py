"""A notebook meets every kind of death in turn, and then trains with what it had."""

import pytest

DATA = """
import os, numpy as np
from sklearn.datasets import load_digits
digits = load_digits()
x, y = (digits.data / 16).astype("float32"), digits.target
"""
DEATHS = [
    ("native_crash", "", "import ctypes; ctypes.string_at(0)"),
    ("native_crash", "", "os.abort()"),
    ("host_oom", "--memory 1200MiB", "hog = [np.ones(1 << 24) for _ in range(24)]"),
    ("hang", "--hang-timeout 30s", "import time; time.sleep(3600)"),
]
TORCH = {
    "build": """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 10); optimizer = torch.optim.Adam(model.parameters(), 0.05)
        def guesses(): return model(torch.from_numpy(x)).detach().numpy()
    """,
    "train": """
        for _ in range(60):
            optimizer.zero_grad()
            scores = model(torch.from_numpy(x))
            torch.nn.functional.cross_entropy(scores, torch.from_numpy(y)).backward()
            optimizer.step()
    """,
}
KERAS = {
    "build": """
        import keras
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, activation="softmax")])
        model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
        def guesses(): return np.asarray(model(x))
    """,
    "train": "history = model.fit(x, y, epochs=3, batch_size=64)",
}
ACCURACY = "float((guesses().argmax(1) == y).mean())"


@pytest.mark.release_only
@pytest.mark.parametrize("cells", [TORCH, KERAS], ids=["torch", "keras"])
@pytest.mark.parametrize("loaded", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_last_cell_trains_with_the_earlier_variables(notebook, cells, loaded):
    """With `loaded` each dying job holds the model too, which costs it a framework's import."""
    notebook.run(DATA)
    notebook.run(cells["build"])
    kernel = notebook.run("os.getpid()").value
    for cause, flags, death in DEATHS:
        source = f"x[:] = 0\n{'model' if loaded else ''}\nprint('dying')\n{death}"
        patient = flags if loaded else flags.replace("30s", "8s")
        outcome = notebook.failing_job(source, f"--retries 0 {patient}")
        assert f"failed ({cause})" in outcome.error
        assert outcome.text() == "dying\n"
        assert notebook.run("os.getpid()").value == kernel
    assert float(notebook.run(ACCURACY).value) < 0.3
    notebook.job(cells["train"])
    assert float(notebook.run(ACCURACY).value) > 0.9


@pytest.mark.release_only
def test_keras_changes_are_found_by_content(notebook):
    notebook.run(DATA)
    notebook.run(KERAS["build"])
    notebook.run("""
        import sys, tensorflow as tf
        model.fit(x[:8], y[:8], verbose=0); sys.earlier = model
        other = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        def poke(): other.weights[1].value[1].assign(3)
        batches = iter(tf.data.Dataset.from_tensor_slices((x, y)))
    """)
    refusal = notebook.failing_job("next(batches)").error
    assert "`batches` cannot travel: it is a tf.data iterator" in refusal
    notebook.job("predicted = model.predict(x[:4], verbose=0); poke()\nmodel")
    notebook.run("assert model is sys.earlier and other.get_weights()[1].tolist() == [0, 3]")


@pytest.mark.release_only
def test_keras_models_of_many_kinds_come_through_whole(notebook):
    notebook.run("""
        import tempfile, keras, numpy as np, tensorflow as tf
        from keras import layers
        from trainshed import state
        def check(x, *stack):
            model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])
            model.compile("adam", "mse")
            expected = model(x, training=False)
            with tempfile.TemporaryDirectory() as folder:
                state.write(state.pack(model), folder)
                arrived = state.unpack(folder)
                tf.train.Checkpoint(arrived).write(folder + "/checkpoint")
            assert np.array_equal(arrived(x, training=False), expected)
        text = layers.TextVectorization(output_sequence_length=3); text.adapt(["a b", "c"])
        recurrent = layers.Embedding(9, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3))
        check(tf.constant(["a c", "b"]), text, *recurrent)
        pictures = np.random.rand(2, 5, 5, 1).astype("float32")
        check(pictures, layers.RandomFlip(), layers.Conv2D(2, 3), layers.BatchNormalization())
        check(pictures, *(layers.Rescaling(1.01) for _ in range(40)))
    """)
