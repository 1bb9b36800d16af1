"""`trainshed.fit` with data sets and callbacks, for which the job's Python drives the trainer."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trainshed
from fit_checks import assert_fits_alike, keras_process, on, printed
from harness import causes
from keras_side import assert_close, build, examples, state_of
from relay import Relay
from tests.trainer.gpu import host_build

pytestmark = pytest.mark.release_only


@pytest.fixture(scope="module")
def process(request):
    with keras_process(request.param) as call:
        yield call


@pytest.fixture
def run(process, shed):
    shed.start()
    return lambda check, *args: process(shed, check, *args)


def kill_once(marker):
    """In a job: kills the trainer in the first attempt, as the kernel's OOM killer might."""
    if "TRAINSHED_JOB_ID" in os.environ and not os.path.exists(marker):
        Path(marker).touch()
        for path in Path("/proc/self/task").glob("*/children"):
            for pid in path.read_text().split():
                os.kill(int(pid), signal.SIGKILL)


def check_a_dataset_with_callbacks():
    import keras
    import tensorflow as tf

    class Meddler(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.predictions = []

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                kill_once("killed")

        def on_epoch_end(self, epoch, logs=None):
            self.predictions.append(self.model.predict(x[:2], verbose=0))
            assert np.isclose(self.model.get_metrics_result()["loss"], logs["val_loss"])
            self.model.layers[1].kernel.assign(self.model.layers[1].kernel * 0.9)

    x, y = examples(50)
    rates = {}

    def make(name):
        model, noted = build("classifier"), rates.setdefault(name, [])
        data = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (x / 2, y))
        # It gets worse as the model learns.
        validation = tf.data.Dataset.from_tensor_slices((x, (y + 1) % 3)).batch(20)
        callbacks = [
            Meddler(),
            keras.callbacks.EarlyStopping("loss", 10, patience=4, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau("val_accuracy", 0.5, patience=2, min_delta=10),
            keras.callbacks.ModelCheckpoint(f"{name}/{{epoch}}.weights.h5", save_weights_only=True),
            keras.callbacks.CSVLogger(f"{name}.csv"),
            keras.callbacks.TensorBoard(f"{name}/board", histogram_freq=1),
            keras.callbacks.TerminateOnNaN(),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda _, logs: noted.append(logs["learning_rate"])
            ),
        ]
        return model, {
            "x": data.shuffle(50, seed=1).batch(8).prefetch(2),
            "epochs": 9,
            "class_weight": {0: 3.0, 1: 1.0, 2: 0.5},
            "validation_data": validation,
            "validation_steps": 2,
            "callbacks": callbacks,
        }

    ours, theirs, said = assert_fits_alike(make)
    assert "training on cpu" in said
    assert "resuming after epoch 2" in said
    (meddler, stop, *_), (their_meddler, their_stop, *_) = (
        keywords["callbacks"] for _, keywords in (ours, theirs)
    )
    assert_close(meddler.predictions, their_meddler.predictions)
    assert stop.stopped_epoch == their_stop.stopped_epoch == 4
    assert_close(stop.best_weights, their_stop.best_weights)
    assert rates["ours"] == rates["theirs"]
    assert len(set(rates["ours"])) == 2
    tables = [np.genfromtxt(f"{name}.csv", delimiter=",") for name in rates]
    assert_close(*tables)
    for name, (model, _) in zip(rates, (ours, theirs), strict=True):
        model.load_weights(f"{name}/4.weights.h5")
        assert list(Path(name, "board/validation").glob("events.*"))
    assert_close(state_of(ours[0]), state_of(theirs[0]))


@on("tensorflow")
def test_a_dataset_and_callbacks_give_the_result_of_keras_even_after_a_kill(run, shed):
    run(check_a_dataset_with_callbacks)
    assert len(shed.json("list")[0]["attempts"]) == 2


def check_a_fit_that_makes_way(gate):
    import keras

    def wait_in_the_first_attempt(epoch, _):
        if epoch == 2 and os.environ.get("TRAINSHED_ATTEMPT") == "1":
            Path(gate).read_text()

    def make(_):
        x, y = examples(20)
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=wait_in_the_first_attempt)]
        keywords = {"batch_size": 6, "epochs": 4, "shuffle": False, "callbacks": callbacks}
        return build("classifier"), keywords | {"x": x, "y": y}

    said = assert_fits_alike(make, preemptible=True, retries=0, memory="2GiB")[2]
    assert "resuming after epoch 2" in said


@pytest.mark.full
@on("tensorflow")
def test_a_preempted_fit_goes_on_to_the_result_of_keras(process, shed, gate):
    shed.start("--host-memory=3G")
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(process, shed, check_a_fit_that_makes_way, str(gate))
        gate.wait_for_job()
        shed.cli("run", "--priority=1", "--memory=2G", "--", "true")
        fit.result()
    assert causes(shed.json("status", "1")) == ["preempted", "none"]


def check_a_loader_and_a_callback_at_each_batch():
    import keras
    import torch

    class Warmup(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * keras.ops.cast(step + 1, "float32")

    class Clipper(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.losses = []

        def on_train_batch_end(self, batch, logs=None):
            self.losses.append(logs["loss"])
            kernel = self.model.layers[-1].kernel
            kernel.assign(keras.ops.clip(kernel, -0.5, 0.5))

        def on_epoch_end(self, epoch, logs=None):
            # On PyTorch nothing is traced, so this counts.
            self.model.layers[1].activation = keras.activations.relu

    x, y = examples(20)

    def make(_):
        model = build("classifier")
        model.optimizer = keras.optimizers.RMSprop(Warmup())
        pairs = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
        loader = torch.utils.data.DataLoader(pairs, batch_size=6)
        keywords = {"validation_data": (x, y, y + 1.0), "validation_batch_size": 9, "epochs": 3}
        return model, keywords | {"x": loader, "validation_freq": 2, "callbacks": [Clipper()]}

    ours, theirs, said = assert_fits_alike(make)
    assert "Clipper acts at each batch" in said
    assert_close(*(keywords["callbacks"][0].losses for _, keywords in (ours, theirs)))


@on("torch")
def test_a_torch_loader_an_own_schedule_and_a_callback_at_each_batch(run):
    run(check_a_loader_and_a_callback_at_each_batch)


def check_a_py_dataset_across_a_network(address, token, elsewhere):
    import keras

    x, y = examples(24)

    class Rolling(keras.utils.PyDataset):
        order = np.arange(24)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            rows = self.order[6 * index : 6 * index + 6]
            return {"b": x[rows, 0], "a": x[rows, 1]}, {"size": x[rows, 2], "kind": y[rows]}

        def on_epoch_end(self):
            self.order = np.roll(self.order, 5)

    def make(name):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((3,), name="b"), keras.Input((3,), name="a")]
        joined = keras.layers.Concatenate()(inputs)
        outputs = {"size": keras.layers.Dense(3)(joined)}
        outputs["kind"] = keras.layers.Dense(3, "softmax")(joined)
        model = keras.Model(inputs, outputs)
        model.compile("adam", {"size": "mse", "kind": "sparse_categorical_crossentropy"})
        Path(elsewhere, f"{name}.csv").write_text("earlier\n")
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1)),
            keras.callbacks.LambdaCallback(lambda epoch, _: epoch == 1 and kill_once("killed")),
            keras.callbacks.ModelCheckpoint(f"{name}/last.keras"),
            keras.callbacks.CSVLogger(Path(elsewhere, f"{name}.csv"), append=True),
        ]
        return model, {"x": Rolling(), "epochs": 3, "shuffle": False, "callbacks": callbacks}

    with trainshed.connect(address, token) as remote:
        (ours, keywords), *_ = assert_fits_alike(make, client=remote, python=sys.executable)
    assert_close(state_of(keras.saving.load_model("ours/last.keras")), state_of(ours))
    assert keywords["callbacks"][-1].filename == f"{elsewhere}/ours.csv"
    lines = Path(elsewhere, "ours.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["earlier", "0", "1", "2"]
    assert not list(Path().glob("trainshed-callback-*"))


@pytest.mark.full
@on("jax")
def test_a_py_dataset_of_dicts_resumes_and_files_come_back_across_a_network(run, shed, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with Relay(shed.home) as relay:
        run(check_a_py_dataset_across_a_network, relay.address, relay.token, elsewhere)


def embedding_model():
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(9, 3, mask_zero=True), keras.layers.GRU(3)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
    return model


def check_batches_of_many_shapes():
    import tensorflow as tf

    def make(_):
        texts = tf.data.Dataset.range(1, 9).map(lambda n: (tf.range(n) + 1, [float(n) / 9]))
        unknown_length = texts.filter(lambda text, _: tf.size(text) != 3).padded_batch(2)
        keywords = {"steps_per_epoch": 3, "epochs": 3, "validation_data": unknown_length}
        return embedding_model(), keywords | {"x": unknown_length.repeat()}

    assert_fits_alike(make)


@pytest.mark.full
@on("tensorflow")
def test_padded_batches_of_a_repeated_set_are_planned_anew(run):
    run(check_batches_of_many_shapes)


def check_on_a_gpu():
    import keras

    def make(_):
        x = np.arange(1, 9).reshape(4, 2)
        # Validation has another length, so the trainer opens the GPU several times.
        keywords = {"validation_data": (x[:, :1], x[:, 0] / 9), "batch_size": 3, "shuffle": False}
        callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))]
        keywords |= {"x": x, "y": x[:, 0] / 9, "epochs": 2, "callbacks": callbacks}
        return embedding_model(), keywords

    assert "training on cuda" in assert_fits_alike(make, device="cuda")[2]


@pytest.mark.full
@on("jax")
def test_the_trainer_takes_the_gpu_within_its_plan(process, shed, gpus):
    shed.env |= host_build.variables(shed.workdir)
    card = gpus.add("nvidia")
    gpus.serve(shed)
    process(shed, check_on_a_gpu)
    [use] = shed.json("list")[0]["attempts"][0]["devices"]
    assert use["budget_source"] == "planned"
    assert 0 < card.peak() <= use["budget_bytes"]


def check_a_folder_of_images():
    import keras

    random = np.random.default_rng(0)
    for index in range(10):
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(f"images/{index % 2}/{index}.png", random.random((8, 8, 3)))

    def make(_):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(2, 3)]
        layers += [keras.layers.BatchNormalization(), keras.layers.Flatten()]
        model = keras.Sequential(
            [keras.Input((6, 6, 3)), *layers, keras.layers.Dense(1, "sigmoid")]
        )
        model.compile("sgd", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
        training, validation = keras.utils.image_dataset_from_directory(
            "images", batch_size=3, image_size=(6, 6), seed=1, validation_split=0.3, subset="both"
        )
        return model, {"x": training, "validation_data": validation.cache(), "epochs": 2}

    assert_fits_alike(make)


@pytest.mark.full
@on("tensorflow")
def test_a_folder_of_images(run):
    run(check_a_folder_of_images)


def check_generators():
    import keras

    def batches(length, *, largest):
        random = np.random.default_rng(0)
        for size in (2, 5, 3, 4):
            yield random.integers(1, largest, (size, length)), np.ones((size, 1))

    def make(_):
        return embedding_model(), {"x": (pair for pair in batches(4, largest=9))}

    assert_fits_alike(make)

    def lose_support(epoch, _):
        if epoch == 1:
            model.layers[-1].kernel.constraint = keras.constraints.MaxNorm(0.01)
            model.compile(model.optimizer, "mse")

    model, data = embedding_model(), {"x": np.ones((4, 2), int), "y": -np.ones(4), "epochs": 2}
    data["callbacks"] = [keras.callbacks.LambdaCallback(lose_support)]
    history, _, said = printed(lambda: trainshed.fit(model, **data))
    assert "going on with Keras itself" in said
    assert len(history.history["mae"]) == 2
    assert np.linalg.norm(model.layers[-1].get_weights()[0]) < 0.011
    model = embedding_model()
    with pytest.raises(trainshed.Unsupported, match="constraint"):
        trainshed.fit(model, **data, engine="native")

    with pytest.raises(trainshed.JobFailed, match="The trainer stopped: a batch has") as failure:
        trainshed.fit(model, batches(4, largest=99))
    assert failure.value.cause == "user_error"
    next(started := batches(4, largest=9))
    with pytest.raises(trainshed.state.CannotTravel, match="has started"):
        trainshed.fit(model, started)


@pytest.mark.full
@on("jax")
def test_generators_and_what_goes_wrong_in_mid_run(run):
    run(check_generators)


def check_bounded_memory(memory):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(64, 1), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((128, 128, 16)), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    # 1.5 GiB, and a whole batch has 512 MiB of activations and their gradients.
    data = tf.data.Dataset.range(1536).map(lambda _: (tf.ones((128, 128, 16)), 1.0)).batch(64)
    history, _, said = printed(lambda: trainshed.fit(model, data, engine="native", memory=memory))
    assert "micro-batches" in said
    assert history.params["steps"] == 24
    assert float(model(np.ones((1, 128, 128, 16)))[0, 0]) == pytest.approx(1, abs=0.1)


@pytest.mark.full
@on("tensorflow")
@pytest.mark.parametrize(("cap", "host"), [("1GiB", "2G"), (None, "1G")])
def test_a_set_that_is_larger_than_the_cap_or_the_host(process, shed, cap, host):
    shed.start("--host-memory", host)
    process(shed, check_bounded_memory, cap)
    [attempt] = shed.json("list")[0]["attempts"]
    assert attempt["host_budget_bytes"] == 2**30


def test_the_job_needs_no_grpc_and_leaves_the_gpu_to_the_trainer():
    program = """
import os, sys
sys.modules["grpc"] = None
from trainshed.runtime import call, drive
call.main = lambda: 0
drive.main()
import trainshed.fitting.python_job
name = "CUDA_VISIBLE_DEVICES"
print(repr(os.environ[name]), drive.TrainerProcess.environment[name])
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "3", "KERAS_BACKEND": "jax"}
    environment["PYTHONPATH"] = str(Path(trainshed.__file__).parents[1])
    said = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert said == "'' 3\n"
