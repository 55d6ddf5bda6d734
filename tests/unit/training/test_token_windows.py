import pickle

import numpy as np
import pytest
import torch

from reknit.errors import UsageError
from reknit.training.data.token_windows import TokenWindows


@pytest.fixture
def path(tmp_path):
    np.arange(65_525, 65_536, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    return tmp_path / "tokens.bin"


def test_only_complete_windows_count(path):
    windows = TokenWindows(path, 4)
    assert [window.tolist() for window in windows] == [list(range(65_525, 65_529)), list(range(65_529, 65_533))]
    assert windows[-1].tolist() == windows[1].tolist()
    assert type(windows[0]) is torch.Tensor
    assert windows[0].dtype == torch.int64


@pytest.mark.parametrize("dtype", ["int64", np.int64, torch.int64])
def test_a_window_is_a_copy_whatever_the_dtype(tmp_path, dtype):
    np.arange(4, dtype=np.int64).tofile(tmp_path / "wide.bin")
    windows = TokenWindows(tmp_path / "wide.bin", 2, dtype)
    windows[1].zero_()
    assert windows[1].tolist() == [2, 3]


def test_a_npy_header_is_not_read_as_tokens(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(6, dtype=np.int32))
    assert [window.tolist() for window in TokenWindows(tmp_path / "tokens.npy", 3)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(UsageError, match="holds int32, not uint16"):
        TokenWindows(tmp_path / "tokens.npy", 3, "uint16")


def test_a_pickle_holds_no_tokens_and_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.arange(60_000, dtype=np.uint16).tofile("tokens.bin")
    data = pickle.dumps(TokenWindows("tokens.bin", 2))
    monkeypatch.chdir("/")
    assert len(data) < 2000
    assert pickle.loads(data)[-1].tolist() == [59_998, 59_999]


@pytest.mark.parametrize(
    ("length", "dtype", "cause"),
    [
        (0, None, "length must be"),
        (12, None, "11 tokens, too few"),
        (2, "uint32", "22 bytes"),
        (2, "float16", "must be integers"),
        (2, "tokens", "integer type"),
    ],
)
def test_bad_arguments(path, length, dtype, cause):
    with pytest.raises(UsageError, match=cause):
        TokenWindows(path, length, dtype)


def test_bad_files(tmp_path):
    (tmp_path / "empty.bin").touch()
    np.save(tmp_path / "matrix.npy", np.zeros((2, 2), dtype=int))
    for name, cause in [("gone.bin", "No such file"), ("empty.bin", "empty file"), ("matrix.npy", "flat array")]:
        with pytest.raises(UsageError, match=cause):
            TokenWindows(tmp_path / name, 2)
