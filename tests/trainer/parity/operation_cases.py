"""The operations of keras.ops, and Python's operators, in a Functional graph."""

import numpy as np

from case_makers import IMAGE, SEQUENCE, L, embedded, graph, keras


def side_by_side(tensors):
    """One case checks many results, since each has weights of its own in the last layer."""
    joined = L.Concatenate()([L.Flatten()(tensor) for tensor in tensors])
    return L.Dense(2)(joined * (joined.shape[-1] ** -0.5))


def of_two(results, shape=SEQUENCE, other=None):
    """`results` takes keras.ops, and two tensors that have gradients."""

    def wire(*inputs):
        return side_by_side(results(keras.ops, *(L.Dense(x.shape[-1])(x) for x in inputs)))

    return graph([shape, other or shape], wire)


def ramp(*shape):
    return np.linspace(0.5, 1.5, np.prod(shape), dtype="float32").reshape(shape)


def own_mask(x):
    return L.GRU(2)(L.Dense(3)(x), mask=keras.ops.max(x, axis=-1) > 0.3)


def columns_of_indices(x):
    first, rest = L.Embedding(9, 2)(x[:, 0]), L.Embedding(9, 3)(x[:, 1:] - 2)
    return side_by_side(
        [first, rest, embedded(x, mask_zero=False), keras.ops.cast(x, "float32") / 9]
    )


def encodings(x):
    modes = [L.CategoryEncoding(9, mode)(x) for mode in ("one_hot", "multi_hot", "count")]
    lone = L.CategoryEncoding(9, "one_hot")(x[:, :1])
    return side_by_side([*modes, lone, keras.ops.one_hot(x, 5, axis=1)])


OPERATORS = {
    "arithmetic": of_two(
        lambda ops, a, b: [
            *(a + b, a - b, a * b, a / (b * b + 1), -a, 2 - a, 0.5 * a + 1, a / 3, a + a),
            *(a**2, (b * b + 0.5) ** ops.tanh(a), 2**a, 1 / (2 + abs(b)), a * a - a),
        ]
    ),
    "broadcasts": of_two(
        lambda ops, a, b: [a + b, b - a, a * b, a / (b * b + 1), ops.maximum(b, a)],
        other=(1, 3),
    ),
    "broadcasts_both_ways": of_two(lambda _, a, b: [a * b, a - b], (4, 1, 3), (1, 2, 1)),
    "constants": of_two(
        lambda ops, a, b: [
            *(a * ramp(3), a + ramp(5, 1), ops.subtract(ramp(1, 5, 3), b), b / ramp(3)),
            *(a + ops.convert_to_tensor(ramp(5, 3)), L.Add()([a, ops.array(ramp(1, 5, 3))])),
        ]
    ),
    "functions": of_two(
        lambda ops, a, b: [
            *(ops.sqrt(a * a + 1), ops.rsqrt(b * b + 1), ops.log(b * b + 1), ops.log1p(a * a)),
            *(ops.exp(a / 4), ops.square(b), ops.sin(a), ops.cos(b), ops.reciprocal(a * a + 1)),
            *(ops.minimum(a, b), ops.maximum(a, 0.2), ops.clip(b, -0.5, 0.7)),
        ]
    ),
    "activations": of_two(
        lambda ops, a, b: [
            *(getattr(ops, name)(a) for name in ("relu", "relu6", "sigmoid", "tanh", "silu")),
            *(getattr(ops, name)(b) for name in ("softplus", "softsign", "selu", "hard_silu")),
            *(ops.gelu(a), ops.gelu(b, approximate=False), ops.leaky_relu(a, 0.3), ops.elu(b)),
            *(ops.softmax(a), ops.softmax(b, axis=1), ops.log_softmax(a, axis=1)),
            keras.activations.relu(a, 0.1, 1.0),
        ]
    ),
    "reductions": of_two(
        lambda ops, a, b: [
            *(ops.mean(a, (1, 2)), ops.sum(b, -1) / 3, ops.max(a, 2), ops.min(b, (1, 3), True)),
            *(ops.var(a, 1), ops.std(b, (2, 3)), ops.norm(a, axis=2), ops.normalize(b, axis=1)),
            ops.max(ops.repeat(a, 2, axis=1), axis=1),
        ],
        IMAGE,
    ),
    "rearrangements": of_two(
        lambda ops, a, b: [
            *(ops.reshape(a, (-1, 6, 14))[:, 1], ops.transpose(a, (0, 3, 1, 2)), ops.flip(b, 2)),
            *(ops.swapaxes(b, 1, -1), ops.moveaxis(a, 1, 3), ops.tile(b, (1, 2, 1, 2))),
            *(ops.repeat(a, 3, -1), ops.squeeze(ops.expand_dims(b, 2), 2)[:, :, 0]),
            *(ops.stack([a, b], 2), ops.concatenate([a, b], -2)),
        ],
        IMAGE,
    ),
    "slices": of_two(
        lambda ops, a, b: [
            *(a[:, -1], a[..., :1], b[:, 1:6:2, ::-1], a[:, None, 2, -2:0:-3], b[:, :99, 3, 1]),
            *(*ops.split(a, 3, axis=2)[::2], ops.split(b, [2, 3], axis=1)[2]),
            *(ops.unstack(b, axis=-1)[1], ops.take(a, [4, 0, 4], axis=1)),
        ],
        IMAGE,
    ),
    "paddings": of_two(
        lambda ops, a, b: [
            ops.pad(a, ((0, 0), (2, 0), (1, 1)), constant_values=0.5),
            ops.pad(b, ((0, 0), (2, 3), (0, 1)), "reflect"),
            ops.pad(b, ((0, 0), (1, 2), (3, 0)), "symmetric"),
        ]
    ),
    "products": of_two(
        lambda ops, a, b: [
            *(a @ ops.transpose(b, (0, 2, 1)), ops.matmul(a, ramp(3, 2)), ops.matmul(b, ramp(3))),
            *(ops.matmul(ramp(2, 5), a), ops.einsum("bij,bik->bkj", a, b)),
            ops.einsum("bij,bij->bi", a, b),
        ]
    ),
    "large_products": of_two(
        lambda ops, a, b: [ops.mean(ops.tanh(a @ b / 8), axis=1)], (2, 33, 31), (2, 31, 35)
    ),
    "large_broadcasts": of_two(
        lambda ops, a, b: [ops.mean(a * b, (1, 3)), ops.mean(a - b, 2), ops.max(a, (2, 3))],
        (2, 400, 3),
        (2, 1, 3),
    ),
    "resized": of_two(lambda ops, a, _: [ops.image.resize(a, (4, 9)), _], IMAGE),
    "encodings": graph([(3,)], encodings, "int32"),
    "own_mask": graph([SEQUENCE], own_mask),
    "computed_indices": graph([(3,)], columns_of_indices, "int32"),
}

# Finite differences cannot follow these.
JUMPS = {
    "comparisons": of_two(
        lambda ops, a, b: [
            *(ops.where(a > b, a, 2 * b), ops.where((a >= 0) & ~(b < 0.2), 1.0, b)),
            *(a * ops.cast((a <= 0) | (b > 1), "float32"), ops.where((a > 0) ^ (b > 0), a, 0.0)),
            *(ops.cast(ops.any(a > 1, axis=1), "float32"), ops.cast(ops.all(b < 1, -1), "float32")),
            ops.cast(ops.equal(ops.floor(a), ops.sign(b)), "float32") + ops.ones_like(a),
            ops.cast(ops.cast(a * 2, "int32"), "float32") * ops.stop_gradient(b),
        ]
    ),
}

DIFFERENTIATED = {f"ops_{name}": case for name, case in OPERATORS.items()}
CASES = DIFFERENTIATED | {f"ops_{name}": case for name, case in JUMPS.items()}

# By the words that the refusal must hold.
REFUSED = {
    "the Cumsum operation": of_two(lambda ops, a, b: [ops.cumsum(a, 1), b]),
    "axis=0 in the Mean operation": of_two(lambda ops, a, b: [a - ops.mean(b, 0, keepdims=True)]),
    "indexing along the batch": of_two(lambda _, a, b: [a[::-1, :], b]),
    "a product along the batch": of_two(lambda ops, a, b: [ops.einsum("bi,cj->bj", a, b)], (3,)),
    "a trainable weight with no gradient": of_two(lambda ops, a, b: [a * ops.stop_gradient(b)]),
    "a narrow integer type": graph([(3,)], lambda x: L.Dense(2)(x - 128), "uint8"),
}
