"""State that a plain pickle gets wrong without a word.

Each trap has three cells. `before` makes the state, `change` changes it, and `check` runs where the
changed state has arrived: back in the notebook, or in a process that restored a snapshot.
"""

from typing import NamedTuple


class Trap(NamedTuple):
    before: str
    change: str
    check: str


VIEWS = Trap(
    """
import numpy as np
big = np.zeros((600, 600)); column = big[:, 3]; backwards = big[::-1]; raw = big.view(np.uint8)
small = np.arange(10); tail = small[5:]
hidden = np.zeros(400_000); left, right = hidden[:300_000], hidden[200_000:]; del hidden
things = np.array([1, "a", None], dtype=object); last_things = things[1:]
masked = np.ma.masked_array(small, small > 7)
octets = bytearray(8); over_octets = np.frombuffer(octets, np.uint8)
frozen = np.broadcast_to(small, (3, 10))
""",
    """
column[7] = 1.5; tail[0] = -1; left[250_000] = 2; last_things[0] = "b"; over_octets[1] = 9
""",
    """
assert big[7, 3] == backwards[-8, 3] == 1.5 and big.sum() == 1.5 and raw.any()
assert small[5] == masked[5] == frozen[2, 5] == -1 and masked.count() == 8
assert right[50_000] == 2 and things[1] == "b" and octets[1] == 9
big[0, 3] = 4; small[9] = 99; right[0] = 3; things[2] = 0; octets[0] = 5
assert (column[0], backwards[-1, 3], tail[-1], left[200_000]) == (4, 4, 99, 3)
assert last_things[1] == 0 and over_octets[0] == 5 and not frozen.flags.writeable
""",
)

WRITE_THROUGH_A_FUNCTION = Trap(
    """
import numpy as np
table = np.zeros(3_000_000); calls = 0
def poke():
    global calls
    calls += 1
    table[2_000_001] += 1
def indirectly(): poke()
""",
    "indirectly()",
    """
assert table[2_000_001] == table.sum() == calls == 1
table = np.zeros(3_000_000); indirectly()
assert table.sum() == 1 and calls == 2 and poke.__globals__ is globals()
""",
)

ALIASES = Trap(
    """
items = [1]; alias = items; holder = {"deep": [(items,)]}; loop = [items]; loop.append(loop)
twin_a = [0]; twin_b = twin_a; doomed = 1; rebound = items
ordered = __import__("collections").OrderedDict(a=1, b=2); views = holder.keys(), ordered.values()
""",
    "items.append(2); twin_b = list(twin_b); del doomed; rebound = 5; fresh = [items]",
    """
assert items == [1, 2] and items is alias is holder["deep"][0][0] is loop[0] is fresh[0]
assert loop[1] is loop and twin_a is not twin_b and rebound == 5 and "doomed" not in globals()
holder["new"] = 1; ordered.move_to_end("a")
assert list(map(list, views)) == [["deep", "new"], [2, 1]]
""",
)

DEFINITIONS = Trap(
    """
import dataclasses, enum, functools, math
scale = 2
class Colour(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Point:
    x: int
    made = []
    def __post_init__(self): Point.made.append(self.x)
    def scaled(self): return self.x * scale
class Careful:
    def __getstate__(self): return 9
    def __setstate__(self, state): self.root = math.sqrt(state) * scale
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
    return step, lambda: count
step, read = counter()
@functools.lru_cache
def times(x): return x * scale
first, colour, careful = Point(1), Colour.RED, Careful()
""",
    """
class Child(Point):
    def scaled(self): return super().scaled() + 1
second = Child(2); step(); colours = [colour]; roots = [careful]; cached = times
def later(): return scale
""",
    """
scale = 10
assert isinstance(first, Point) and isinstance(second, Point) and type(second) is Child
assert (first.scaled(), second.scaled(), later(), times(3)) == (10, 21, 10, 30)
assert Point.made == [1, 2] and dataclasses.replace(first) == first and cached is times
assert colours[0] is colour is Colour.RED and careful.root == 6
step()
assert read() == 2
""",
)

IMPORTS = Trap(
    "import xml.dom.minidom, os.path as paths\nfrom os import environ",
    """
import wsgiref.headers
tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName; env = environ
""",
    """
import os, sys
assert tag == "a" and xml is sys.modules["xml"] and xml.dom.minidom and wsgiref.headers.Headers
assert paths is os.path and env is environ is os.environ
""",
)

SEEDS = Trap(
    """
import random, numpy as np
from random import random as draw
random.seed(1); np.random.seed(2); generator = np.random.default_rng(3)
""",
    "drawn = [draw(), np.random.rand(), generator.random()]",
    """
drawn += [draw(), np.random.rand(), generator.random()]
sources = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3)]
assert drawn == [source.random() for source in sources * 2]
random.seed(1)
assert draw() == drawn[0]
""",
)

FRAMES = Trap(
    """
import numpy as np, pandas as pd
frame = pd.DataFrame({"a": np.arange(50_000.0), "b": "text"}); lazy_copy = frame.copy(deep=False)
other = frame.rename(columns=str.upper)
""",
    "lazy_copy.loc[0, 'a'] = -1",
    """
assert (frame.a[0], other.A[0], lazy_copy.a[0]) == (0, 0, -1)
other.loc[1, "A"] = -2
assert frame.a[1] == 1 and frame.b[1] == "text"
""",
)

MAPPED_FILE = Trap(
    """
import numpy as np
mapped = np.lib.format.open_memmap("mapped.npy", "w+", np.int64, (100,)); half = mapped[50:]
with open("mapped.npy", "rb") as closed: pass
""",
    "half[0] = 1; name = closed.name",
    """
half[1] = 2
assert list(np.load(name)[50:52]) == list(mapped[50:52]) == [1, 2] and closed.closed
""",
)

TORCH = Trap(
    """
import copy, warnings, numpy as np, torch
torch.manual_seed(0); torch.set_default_dtype(torch.float64)
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
        self.b.weight = self.a.weight
    def forward(self, x): return self.b(torch.nn.functional.dropout(self.a(x)))
def build():
    torch.manual_seed(1)
    net = Net(); adam = torch.optim.Adam(net.parameters(), 0.1)
    return net, adam, torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)
def train(net, adam, schedule):
    adam.zero_grad(); loss = net(data).square().mean(); loss.backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        adam.step(); schedule.step()
    return loss
data = torch.randn(8, 128)
model, optimizer, scheduler = build()
models = {"best": model}; weights = model.state_dict()
tensor = torch.zeros(100_000); as_array = tensor.numpy(); row = tensor.view(100, -1)[3]
halves = torch.ones(3, dtype=torch.bfloat16); sparse = torch.eye(3).to_sparse()
def poke(): halves.data[1] = 5
""",
    """
loss = train(model, optimizer, scheduler)
as_array[3001] = 7; poke(); dense = sparse.to_dense()
""",
    """
assert torch.get_default_dtype() == torch.float64 and isinstance(model, Net)
assert optimizer.param_groups[0]["params"][0] is model.a.weight is model.b.weight
assert scheduler.optimizer is optimizer and models["best"] is model
assert model.a.weight.grad is not None and loss.requires_grad
try: (loss * model.a.weight).sum().backward()
except RuntimeError as error: assert "computed in another process" in str(error)
else: assert False, "a gradient left out the loss's share"
train(model, optimizer, scheduler)
assert torch.equal(weights["a.weight"], model.a.weight)
reference = build(); train(*reference); train(*reference)
assert torch.equal(reference[0].a.weight, model.a.weight) and scheduler.get_last_lr() == [0.025]
assert tensor[3001] == row[1] == 7 and halves.tolist() == [1, 5, 1] and dense.trace() == 3
row[2] = 8
assert as_array[3002] == 8 and halves.resize_(9).numel() == 9
torch.set_default_dtype(torch.float32)
""",
)

KERAS = Trap(
    """
import keras, numpy as np, tensorflow as tf
@keras.saving.register_keras_serializable("traps")
class Scale(keras.layers.Layer):
    def build(self, shape): self.factor = self.add_weight(shape=(), initializer="ones")
    def call(self, x):
        self.add_loss(0.01 * self.factor**2)
        return x * self.factor
class Head(keras.Model):
    def __init__(self, needs_no_config):
        super().__init__()
        self.parts = [keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        self.named = {"double": keras.layers.Lambda(lambda x: x * 2)}
    def call(self, x): return self.named["double"](self.parts[1](self.parts[0](x)))
def quartic(y, guess): return keras.ops.mean((y - guess) ** 4)
def build():
    keras.utils.set_random_seed(1)
    base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), Scale()])
    inputs = keras.Input((4,))
    model = keras.Model(inputs, Head(object())(base(inputs)))
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=[base.layers[0].kernel])
    model.compile(optimizer, quartic, metrics=["mae"])
    return base, model, optimizer
def fit(model): return model.fit(x, x[:, :1], batch_size=8, shuffle=False, verbose=0)
x = np.linspace(0, 1, 64, dtype="float32").reshape(16, 4)
base, model, optimizer = build()
kernel = base.layers[0].kernel; models = [model]; untrained = kernel.numpy()
plain = keras.Model(base.inputs, base.layers[0].output)
count = tf.Variable(0)
@tf.function
def bump(): count.assign_add(1)
bump()
words = keras.layers.StringLookup(vocabulary=["a", "b"])
keras.mixed_precision.set_global_policy("mixed_bfloat16")
""",
    """
history = fit(model); bump(); indices = words(["b"])
drawn = [float(tf.random.uniform(())), float(keras.random.uniform(()))]
""",
    """
assert keras.mixed_precision.global_policy().name == "mixed_bfloat16"
keras.mixed_precision.set_global_policy("float32")
drawn += [float(tf.random.uniform(())), float(keras.random.uniform(()))]
assert model.layers[1] is base and base.layers[0].kernel is kernel and models[0] is model
assert model.optimizer is optimizer and int(optimizer.iterations) == 2
assert history.model is model and len(history.history["mae"]) == 1
assert isinstance(base.layers[1], Scale) and not np.allclose(untrained, kernel.numpy())
assert keras.layers.Dense(1).name not in (base.layers[0].name, model.layers[2].parts[1].name)
bump()
assert int(count) == 3 and int(indices[0]) == int(words("b")) == 2
fit(model)
base.save("base.keras")
assert np.array_equal(keras.models.load_model("base.keras")(x), base(x))
assert len(plain.get_config()["layers"]) == 2
_, reference, _ = build()
assert drawn == [float(f(())) for f in (tf.random.uniform, keras.random.uniform) * 2]
fit(reference); fit(reference)
assert all(map(np.array_equal, reference.get_weights(), model.get_weights()))
""",
)

OWN_MODULE = Trap(
    """
import pathlib, sys
pathlib.Path("trap_config.py").write_text('''
import threading
rate, doomed, table, untouched, lock = 0.1, 1, {"a": 1}, [0], threading.Lock()
debug, steps = False, [1]
class Settings:
    size = 1
    def twice(self): return 2 * self.size
def look_up(key, known=table): return known[key]
def set_rate(new):
    global rate
    rate = new
''')
sys.path.insert(0, str(pathlib.Path.cwd()))
import trap_config
from trap_config import Settings, untouched
trap_config.table["b"] = 2; Settings.size = 5; del trap_config.doomed
Settings.thrice = lambda self: 3 * self.size
trap_config.debug = trap_config.extra = True; trap_config.steps.append(2)
""",
    """
assert trap_config.table == {"a": 1, "b": 2} and Settings().thrice() == 15
assert not hasattr(trap_config, "doomed") and untouched is trap_config.untouched
trap_config.set_rate(0.5); trap_config.table["c"] = 3; Settings.size = 6
trap_config.debug = False; trap_config.steps.pop(); del trap_config.extra
""",
    """
assert trap_config.look_up("c") == 3
assert (trap_config.debug, trap_config.steps, hasattr(trap_config, "extra")) == (False, [1], False)
assert trap_config.rate == 0.5 and trap_config.table == {"a": 1, "b": 2, "c": 3}
assert (Settings().twice(), Settings().thrice()) == (12, 18) and not hasattr(trap_config, "doomed")
assert untouched is trap_config.untouched and trap_config.lock.acquire(blocking=False)
trap_config.lock.release()
""",
)

OWN_FUNCTIONS = Trap(
    """
import pathlib, sys
pathlib.Path("trap_tools.py").write_text('''
import functools
UNSET = object()
def counted(function):
    calls = 0
    @functools.wraps(function)
    def wrapper():
        nonlocal calls
        calls += 1
        return calls
    return wrapper
@counted
def tick(): pass
def remember(item, seen=[], *, by_name={}):
    seen.append(item); by_name[item] = remember.total = remember.total + 1
    return seen, by_name
remember.total = 0
def is_unset(value=UNSET): return value is UNSET
class Log:
    def __call__(self, line, lines=[]):
        lines.append(line)
        return lines
''')
sys.path.insert(0, str(pathlib.Path.cwd()))
from trap_tools import UNSET, Log, is_unset, remember, tick
tick(); remember("a"); Log()(1)
""",
    """
assert tick() == 2 and is_unset() and is_unset(UNSET)
remember("b"); Log()(2)
""",
    """
assert tick() == 3 and Log()(3) == [1, 2, 3] and is_unset() and is_unset(UNSET)
assert remember("c") == (["a", "b", "c"], {"a": 1, "b": 2, "c": 3})
""",
)

LIBRARIES = Trap(
    """
import mimetypes, pathlib, sys, pandas as pd
from mimetypes import suffix_map
from tqdm import tqdm
pathlib.Path("trap_setup.py").write_text('''
class Setup:
    def run(self): _images()
    def never(self):
        import gc
        gc.disable()
def _images():
    from PIL import ImageFile
    ImageFile.LOAD_TRUNCATED_IMAGES = True
''')
sys.path.insert(0, str(pathlib.Path.cwd()))
import trap_setup
trap_setup.Setup().run(); tqdm.pandas(disable=True)
mimetypes.knownfiles.append("mine"); del mimetypes.encodings_map[".gz"]; suffix_map[".a"] = ".b"
setattr(mimetypes, "flag", 1)
def later():
    import colorsys
    colorsys.ONE_THIRD = 0.3
""",
    """
from PIL import ImageFile
assert ImageFile.LOAD_TRUNCATED_IMAGES and mimetypes.flag == 1
assert pd.Series([1]).progress_apply(str).tolist() == ["1"]
assert mimetypes.knownfiles[-1] == "mine" and ".gz" not in mimetypes.encodings_map
suffix_map.update({".c": ".d"}); later()
""",
    """
import colorsys
assert ImageFile.LOAD_TRUNCATED_IMAGES and mimetypes.flag == 1 and colorsys.ONE_THIRD == 0.3
assert pd.Series([1]).progress_apply(str).tolist() == ["1"]
assert mimetypes.knownfiles[-1] == "mine" and ".gz" not in mimetypes.encodings_map
assert suffix_map is mimetypes.suffix_map and suffix_map[".a"] + suffix_map[".c"] == ".b.d"
""",
)

OPTIONS = Trap(
    """
import decimal, logging, sys, warnings, numpy as np, pandas as pd, sklearn
from PIL import ImageFile
from sklearn.exceptions import ConvergenceWarning
class Loud(logging.Formatter):
    def format(self, record): return record.getMessage().upper()
log = logging.getLogger("trap"); log.setLevel("DEBUG"); log.propagate = False
handler = logging.FileHandler("trap.log", "w"); handler.setFormatter(Loud())
log.addHandler(handler)
log.debug("one")
warnings.filterwarnings("error", category=ConvergenceWarning)
pd.options.display.float_format = lambda x: f"<{x}>"; np.seterr(divide="raise")
decimal.getcontext().prec = 5; ImageFile.LOAD_TRUNCATED_IMAGES = True
""",
    """
import logging
logging.getLogger("trap").debug("two")
assert "<1.5>" in repr(pd.DataFrame([1.5])) and np.geterr()["divide"] == "raise"
assert ImageFile.LOAD_TRUNCATED_IMAGES and str(decimal.Decimal(1) / 3) == "0.33333"
sklearn.set_config(transform_output="pandas"); np.set_printoptions(precision=2)
pd.set_option("display.max_rows", 7); ImageFile.MAXBLOCK = 99
""",
    """
log.debug("three")
assert open("trap.log").read().split() == ["ONE", "TWO", "THREE"] and log.handlers == [handler]
assert sklearn.get_config()["transform_output"] == "pandas" and str(np.ones(1) / 3) == "[0.33]"
assert pd.options.display.max_rows == 7 and "<1.5>" in repr(pd.DataFrame([1.5]))
assert ImageFile.LOAD_TRUNCATED_IMAGES and ImageFile.MAXBLOCK == 99
assert np.geterr()["divide"] == "raise" and decimal.getcontext().prec == 5
try: warnings.warn("slow", ConvergenceWarning)
except ConvergenceWarning: pass
else: assert False, "the filter is gone"
np.seterr(divide="warn"); sklearn.set_config(transform_output="default"); log.handlers.clear()
""",
)

JAX = Trap(
    """
import dataclasses, jax, jax.numpy as jnp
jax.config.update("jax_enable_x64", True)
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Params:
    weight: object
    name: str = dataclasses.field(default="p", metadata={"static": True})
class Pair:
    def __init__(self, a, b): self.a, self.b = a, b
jax.tree_util.register_pytree_node(Pair, lambda p: ((p.a, p.b), None), lambda _, both: Pair(*both))
@jax.jit
def double(tree): return jax.tree.map(lambda x: 2 * x, tree)
state = Pair(Params(jnp.array([2**40 + 1])), jnp.asarray(1.5)); key = jax.random.key(3)
""",
    "state = double(state); key, _ = jax.random.split(key)",
    """
state = double(state)
assert state.a.weight.tolist() == [2**42 + 4] and jnp.zeros(1).dtype == jnp.float64
assert (state.b * jnp.ones(1, jnp.float16)).dtype == jnp.float16
assert jax.tree_util.keystr(jax.tree.leaves_with_path(state.a)[0][0]) == ".weight"
assert key == jax.random.split(jax.random.key(3))[0]
""",
)

DATA_SETS = Trap(
    """
import keras, os, numpy as np, tensorflow as tf
Dataset = tf.data.Dataset
open("lines.txt", "w").write("a\\nb\\n")
scale, offset = 2, tf.Variable(0)
words = keras.layers.StringLookup(vocabulary=["b", "a"])
def count():
    yield from range(3)
pairs = Dataset.from_tensor_slices(({"x": np.arange(6)}, np.arange(6.0)))
sets = [
    pairs.shuffle(6, 1, False).map(lambda x, y: x["x"] * scale, tf.data.AUTOTUNE)
    .batch(2).prefetch(1),
    Dataset.range(4, output_type=tf.int32).map(lambda n: n + offset).repeat(2).skip(1),
    tf.data.TextLineDataset("lines.txt").map(words).enumerate(),
    Dataset.from_generator(count, output_signature=tf.TensorSpec((), tf.int32))
    .filter(lambda n: n > 0),
    Dataset.range(3).map(lambda n: tf.py_function(lambda n: n * 5, [n], tf.int64)).take(2),
    Dataset.range(1, 4).map(tf.range).padded_batch(2).unbatch().cache(),
    Dataset.range(5).window(2).flat_map(lambda window: window.batch(2))
    .with_options(tf.data.Options()),
    Dataset.zip(Dataset.from_tensors(1).concatenate(Dataset.from_tensors(2)), Dataset.range(9)),
    Dataset.range(2).interleave(lambda n: Dataset.range(n, 3), 2, num_parallel_calls=2)
    .ragged_batch(2),
]
with tf.io.TFRecordWriter("records") as writer: writer.write(b"one")
del writer; os.makedirs("pictures/cat", exist_ok=True)
tf.io.write_file("pictures/cat/1.png", tf.io.encode_png(np.full((2, 2, 3), 9, "uint8")))
numbers = Dataset.range(9)
sets += [
    keras.utils.image_dataset_from_directory("pictures", image_size=(1, 1), shuffle=False),
    Dataset.list_files("record*", shuffle=False).interleave(tf.data.TFRecordDataset),
    tf.data.TFRecordDataset(["records"], num_parallel_reads=2),
    tf.data.TFRecordDataset("records")
    .concatenate(tf.data.FixedLengthRecordDataset("lines.txt", 2)),
    numbers.scan(np.int64(0), lambda total, n: (total + n, total)).unique().shard(2, 1),
    numbers.take_while(lambda n: n < 5).batch(4, num_parallel_calls=2).rebatch(2).ignore_errors(),
    numbers.bucket_by_sequence_length(lambda n: tf.cast(n, tf.int32), [4], [2, 3]),
    Dataset.choose_from_datasets([numbers, numbers], Dataset.range(2).repeat(2)),
    numbers.map(tf.range).sparse_batch(3, [9]).map(tf.sparse.reduce_sum),
    numbers.apply(tf.data.experimental.assert_cardinality(9)),
]
sets[0].class_names = ["cat"]; scale = 100
def read(): return [str(tf.nest.map_structure(np.asarray, list(each))) for each in sets]
""",
    "offset.assign(10); expected = read(); sets.append(sets[0].unbatch().take(1))",
    """
assert read()[:-1] == expected and sets[0].class_names == ["cat"]
assert sorted(map(int, sets[0].unbatch())) == [0, 2, 4, 6, 8, 10]
assert list(map(int, sets[1]))[:3] == [11, 12, 13]
""",
)

TORCH_PROGRAMS = Trap(
    """
import torch
from torch import nn
torch.backends.cudnn.benchmark = True
def build():
    torch.manual_seed(0)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    traced = torch.jit.trace(nn.Linear(4, 1), torch.ones(1, 4))
    parts = [normed, nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), scripted, traced]
    whole = nn.Sequential(*parts)
    return whole, torch.optim.Adam(whole.parameters(), 0.1), torch.Generator().manual_seed(1)
def step(net, adam, source):
    adam.zero_grad(); net(torch.randn(8, 4, generator=source)).square().mean().backward()
    adam.step()
state = build()
""",
    "assert torch.backends.cudnn.benchmark; step(*state); torch.set_printoptions(precision=1)",
    """
step(*state)
reference = build(); step(*reference); step(*reference)
assert all(map(torch.equal, state[0].state_dict().values(), reference[0].state_dict().values()))
assert torch.backends.cudnn.benchmark and str(torch.ones(1) / 3) == "tensor([0.3])"
nn.utils.parametrize.remove_parametrizations(state[0][0], "weight")
assert type(state[0][0]) is nn.Linear
""",
)

PLAIN = {
    "views": VIEWS,
    "write through a function": WRITE_THROUGH_A_FUNCTION,
    "aliases": ALIASES,
    "definitions": DEFINITIONS,
    "imports": IMPORTS,
    "seeds": SEEDS,
    "frames": FRAMES,
    "mapped file": MAPPED_FILE,
    "own module": OWN_MODULE,
    "own functions": OWN_FUNCTIONS,
    "libraries": LIBRARIES,
    "options": OPTIONS,
}
FRAMEWORKS = {
    "torch": TORCH,
    "keras": KERAS,
    "jax": JAX,
    "tf.data": DATA_SETS,
    "torch programs": TORCH_PROGRAMS,
}
