"""Renews the descriptions of the models that the GPU check trains without Keras.

They are those of benchmarks/models.py, and two small ones of the layers that those lack.

usage: ./dev exec frameworks python -m tools.gpu_check_models [FOLDER]
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.models import WORKLOADS

FOLDER = Path(__file__).resolve().parents[1] / "tools/gpu_check/models"


def _classifier(inputs: Any, features: Any) -> Any:
    import keras

    # With the check's small random weights, the loss would otherwise hardly depend on them.
    features = keras.layers.LayerNormalization(epsilon=1e-8, center=False, scale=False)(features)
    model = keras.Model(inputs, keras.layers.Dense(4, "softmax")(features))
    model.compile(keras.optimizers.SGD(0.002), "sparse_categorical_crossentropy")
    return model


def picture_layers() -> Any:
    """Has 64 channels, which is wide enough for a GPU to multiply in bfloat16."""
    from keras import Input, layers

    def normalized(x: Any) -> Any:
        return layers.BatchNormalization(center=False, scale=False)(x)

    pictures = Input((16, 16, 3))
    x = layers.Conv2D(64, 3, 2, use_bias=False)(layers.ZeroPadding2D()(pictures))
    x = layers.Activation("swish")(normalized(x))
    y = layers.SeparableConv2D(64, 3, 2, "same", activation="relu")(x)
    y = layers.Conv2D(64, 3, padding="same", groups=4)(y)
    gate = layers.Dense(64, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    grown = layers.Conv2DTranspose(64, 3, 2, "same")(layers.Multiply()([y, gate]))
    x = layers.ReLU()(layers.Add()([x, normalized(grown)]))
    x = layers.Concatenate()([x, layers.UpSampling2D(interpolation="bilinear")(y)])
    return _classifier(pictures, layers.GlobalAveragePooling2D()(x))


def sequence_layers() -> Any:
    from keras import Input, layers

    tokens = Input((64,), dtype="int32")
    x = layers.Embedding(20, 64, mask_zero=True)(tokens)
    attended = layers.MultiHeadAttention(2, 64)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    _, *state = layers.LSTM(16, return_state=True)(x)
    return _classifier(tokens, layers.LSTM(16)(x, initial_state=state))


def _without_addresses(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != "shared_object_id"}


def main() -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER
    builders = {name: workload.build for name, workload in WORKLOADS.items()}
    builders |= {build.__name__: build for build in (picture_layers, sequence_layers)}
    for name, build in builders.items():
        # Layers are numbered from the start of a session.
        keras.backend.clear_session()
        text = json.dumps(keras.saving.serialize_keras_object(build()))
        config = json.loads(text, object_hook=_without_addresses)
        (folder / f"{name}.json").write_text(json.dumps(config, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
