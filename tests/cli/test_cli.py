import gzip
import os
import pickle
import zipfile

import numpy as np
import pytest
from support import BFLOAT16, python

from nkcore._cli import main


def nkcore(*arguments, **environment):
    return python("-m", "nkcore", *arguments, **environment)


def test_the_demo_makes_its_own_data(device):
    result = nkcore("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert device.name in result.stdout
    assert "all 16,777,216 elements match" in result.stdout
    assert result.stdout.count("GB/s") == 3


@pytest.mark.parametrize(
    "values",
    [np.arange(12, dtype=">i8").reshape(3, 4).T, np.float16([np.nan, np.inf, 1]), np.zeros((0, 3))],
    ids=["big-endian", "special", "empty"],
)
def test_the_demo_takes_a_file(tmp_path, values):
    np.save(tmp_path / "my data.npy", values)
    result = nkcore("demo", tmp_path / "my data.npy")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"all {values.size} elements match" in result.stdout


@pytest.mark.parametrize(
    "fault", ["missing", "folder", "empty", "text", "cut", "objects", "strings"]
)
def test_a_bad_file_gets_one_line(tmp_path, fault):
    path = tmp_path / "data.npy"
    if fault == "folder":
        path.mkdir()
    elif fault in ("empty", "text"):
        path.write_text("1,2,3\n" * 9 * (fault == "text"))
    elif fault != "missing":
        np.save(path, {"cut": np.zeros(99), "objects": [None], "strings": ["a"]}[fault])
        if fault == "cut":
            path.write_bytes(path.read_bytes()[:-8])
    result = nkcore("demo", path)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert str(path) in line


def save_as_torch_does(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data/data.pkl", b"")


@pytest.mark.parametrize(
    ("name", "save", "words"),
    [
        (
            "a.npz",
            lambda path: np.savez(path, x=[1], y=[2]),
            ".npz archive of the arrays ['x', 'y']",
        ),
        ("a.npz", lambda path: np.savez_compressed(path, [1]), ".npz archive"),
        ("a.pt", save_as_torch_does, "torch.save"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps(np.ones(3))), "a pickle"),
        ("a.csv", lambda path: np.savetxt(path, np.ones(3)), "is text"),
        ("a.bin", np.ones(3).tofile, "not a .npy file"),
        ("a.npy.gz", lambda path: path.write_bytes(gzip.compress(b"")), "gzip"),
        ("a.npy", lambda path: np.save(path, {"x": 1}), "Python objects"),
        ("a.npy", lambda path: np.save(path, np.ones(3, BFLOAT16)), "bfloat16"),
        ("a", lambda path: np.save(path, [1]), "a.npy"),
        ("a.npy", os.mkfifo, "a pipe"),
    ],
)
def test_a_good_file_of_another_kind_is_named(tmp_path, capsys, name, save, words):
    save(tmp_path / name)
    assert main(["demo", str(tmp_path / name)]) == 1
    message = capsys.readouterr().err.replace(str(tmp_path), "")
    assert words in message
    assert "damaged" not in message


def test_the_doctor_compiles_a_kernel(device):
    result = nkcore("doctor")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"ok    {device.name:9s}{device.model}; compiled and ran a kernel" in result.stdout


def test_the_doctor_says_how_to_mend_each_failure(tmp_path):
    (tmp_path / "file").touch()
    unusable = str(tmp_path / "file" / "folder")
    result = nkcore(
        "doctor", NKCORE_DEVICE="cuda:99", NKCORE_CACHE_DIR=unusable, NKCORE_SOCKET_DIR=unusable
    )
    assert result.returncode == 1
    assert result.stdout.count("FAIL") == result.stdout.count("      mend") == 3
    for command in ("unset NKCORE_DEVICE", "export NKCORE_CACHE_DIR", "export NKCORE_SOCKET_DIR"):
        assert command in result.stdout
