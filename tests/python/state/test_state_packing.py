import shutil
import socket

import numpy as np
import pytest

from trainshed import state


@pytest.fixture
def send(tmp_path):
    def send(value):
        state.write(state.pack(value), tmp_path / "packed")
        return state.unpack(tmp_path / "packed")

    return send


@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.empty((0, 3)),
        np.asfortranarray(np.arange(60_000).reshape(200, 300)),
        np.arange(100_000, dtype=">i2")[::-3],
        np.array(["2020-01-01", "NaT"], "datetime64[D]"),
        np.array([(1, "é")], [("a", "u1"), ("b", "U2")]),
        np.array(["long " * 20, ""], np.dtypes.StringDType())[::-1],
        np.rec.fromrecords([(1, 2.0)], names="a,b"),
        np.frombuffer(bytes(range(17)), np.float32, offset=1),
        np.lib.stride_tricks.sliding_window_view(np.arange(9), 3),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_arrive_equal(send, array):
    arrived = send(array)
    assert type(arrived) is type(array)
    assert arrived.flags.writeable == array.flags.writeable
    np.testing.assert_array_equal(arrived, array, strict=True)


def test_a_large_array_is_not_copied_and_rows_do_not_multiply_it():
    array = np.zeros((1000, 1000))
    files = state.pack([list(array), array[:10]]).files
    (large,) = (view for view in files.values() if len(view) > 1 << 20)
    assert len(large) == array.nbytes
    assert np.shares_memory(np.frombuffer(large), array)


def test_arrays_are_private_and_outlive_their_files(send, tmp_path):
    first = send(np.ones(1 << 18))
    first[0] = 5
    assert state.unpack(tmp_path / "packed")[0] == 1
    send(np.zeros(1 << 18))
    shutil.rmtree(tmp_path / "packed")
    assert first.sum() == (1 << 18) + 4


def test_a_file_that_was_cut_short_is_an_error(send, tmp_path):
    send(np.ones(1 << 18))
    (tmp_path / "packed/part-0").write_bytes(b"short")
    with pytest.raises(OSError, match="is damaged"):
        state.unpack(tmp_path / "packed")


def test_a_function_takes_its_globals_along_and_a_live_class_is_left_alone(send):
    scope = {"__name__": "__main__"}
    exec("k = 2\nclass C:\n  def get(self): return k\ndef f(n): return n and k + f(n - 1)", scope)
    function, instance = send((scope["f"], scope["C"]()))
    scope["k"] = 10
    assert function(3) == 6
    assert isinstance(instance, scope["C"])
    assert instance.get() == 10


def test_what_cannot_travel_is_named():
    with (
        open(__file__) as file,
        pytest.raises(state.CannotTravel, match=r"`x`.*holds an open file"),
    ):
        state.pack([file], "x")
    with socket.socket() as unbound, pytest.raises(state.CannotTravel, match=r"it is a socket\."):
        state.pack(unbound)
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(state.CannotTravel, match="recursion"):
        state.pack(deep)


@pytest.mark.release_only
def test_a_storage_that_is_copied_in_pieces_is_whole(tmp_path):
    """As one on a GPU is. The stand-ins for a GPU hold no content to check this with."""
    import torch

    from trainshed.state import spill, torch_devices

    copies = spill.Copies(tmp_path)
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in (5, 70 << 20, 9_000_001)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    made = [copies.of(s, s.nbytes(), lambda s=s: torch_devices.pieces_of(s)) for s in storages]
    assert [bytes(copy) for copy in made] == [tensor.numpy().tobytes() for tensor in tensors]
    assert copies.of(storages[1], 0, list) is made[1]
