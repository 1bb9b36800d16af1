"""Cells that train for several epochs, and crash in the last once some progress has been saved.

None knows of Trainshed, but for `pace`, which stands for the hours that an epoch takes.
"""

from typing import NamedTuple

PACE = """
import ctypes, glob, os, time
def saves():
    above = os.path.dirname(os.environ["TRAINSHED_CHECKPOINT_DIR"].removesuffix("/notebook") + "/")
    found = glob.glob(above + "/**/.trainshed-progress/**/snapshot-*", recursive=True)
    return [path for path in found if not path.endswith(".tmp")]
def pace():
    if saves():
        ctypes.string_at(0)
    time.sleep(0.3)
"""


class Training(NamedTuple):
    setup: str
    train: str
    # The number of the optimizer's steps so far, and the loss.
    steps: str
    loss: str
    go_on: str
    moment: str


TORCH = Training(
    """
import torch
torch.manual_seed(0)
x = torch.randn(64, 4); y = x.sum(1, keepdim=True)
loader = torch.utils.data.DataLoader(list(zip(x, y)), batch_size=16, shuffle=True)
model = torch.nn.Linear(4, 1); optimizer = torch.optim.Adam(model.parameters(), 0.05)
def train_epoch():
    for inputs, wanted in loader:
        (model(inputs) - wanted).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
""",
    "for epoch in range(2000):\n    train_epoch()\n    with torch.no_grad():\n        pace()",
    "int(optimizer.state[model.weight].get('step', 0))",
    "(model(x) - y).square().mean().item()",
    "assert optimizer.state[model.weight]['step'] == 4 * (epoch + 1)\n"
    "for _ in range(40): train_epoch()",
    "between two turns of the loop",
)
KERAS = Training(
    """
import keras, numpy as np, tensorflow as tf
x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32"); y = x.sum(1, keepdims=True)
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64).map(lambda a, b: (a, b + 0)).batch(16)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse")
slow = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: pace())
""",
    "history = model.fit(data, epochs=2000, callbacks=[slow], verbose=0)",
    "int(model.optimizer.iterations)",
    "model.evaluate(data, verbose=0)",
    "assert model.optimizer.iterations == 4 * len(model.history.epoch)\n"
    "model.fit(data, epochs=40, verbose=0)",
    "at the end of Keras's epoch",
)
HUGGING_FACE = Training(
    """
import torch, transformers
torch.manual_seed(0)
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__(); self.line = torch.nn.Linear(4, 1)
    def forward(self, x, labels):
        return {"loss": (self.line(x)[:, 0] - labels).square().mean()}
class Slow(transformers.TrainerCallback):
    def on_epoch_begin(self, *args, **options): pace()
x = torch.randn(64, 4); model = Net()
options = transformers.TrainingArguments(
    "out", per_device_train_batch_size=16, num_train_epochs=2000, learning_rate=0.05,
    save_strategy="no", report_to=[],
)
rows = [{"x": row, "labels": row.sum()} for row in x]
trainer = transformers.Trainer(model, options, train_dataset=rows, callbacks=[Slow()])
""",
    "trainer.train()",
    "trainer.state.global_step",
    "model(x, x.sum(1))['loss'].item()",
    "trainer.remove_callback(Slow); options.num_train_epochs = 40; trainer.train()",
    "after an optimizer's step",
)
