"""Limits and layouts that other people's machines have."""

import os
import tempfile

import pytest
from support import python, run_script

import nkcore as nk
from nkcore._backends import host_memory
from nkcore._base import cgroups
from nkcore._base.native.workers import core_count
from nkcore._sharing import directory

MiB = 1 << 20


@pytest.mark.parametrize(
    ("line", "job", "limit", "used"),
    [
        ("0::", "slurm/job", "memory.max", "anon {}\nshmem 0\n"),
        ("4:memory:", "memory/slurm/job", "memory.limit_in_bytes", "total_rss {}\ntotal_shmem 0\n"),
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_a_batch_jobs_memory_limit_counts(monkeypatch, tmp_path, line, job, limit, used):
    half = host_memory.total_memory() // 2
    (tmp_path / job / "step").mkdir(parents=True)
    (tmp_path / job / "step" / limit).write_text("max\n")
    (tmp_path / job / limit).write_text(f"{half}\n")
    (tmp_path / job / "memory.stat").write_text(used.format(half - 64 * MiB))
    (tmp_path / "membership").write_text(f"1:cpu,cpuacct:/\n{line}/slurm/job/step\n")
    pool = nk.Pool("cpu")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_groups", host_memory._groups.__wrapped__)
    monkeypatch.setattr(host_memory, "total_memory", host_memory.total_memory.__wrapped__)
    with pytest.raises(nk.OutOfMemoryError):
        nk.empty(128 * MiB, "u1", memory=pool)
    (tmp_path / job / "memory.stat").write_text(used.format(0))
    assert nk.empty(128 * MiB, "u1", memory=pool).nbytes


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "200", "cpu/a/cpu.cfs_period_us": "50"}, 4),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "50"}, 64),
    ],
)
def test_a_containers_quota_of_cores_counts(monkeypatch, tmp_path, line, files, cores):
    for name, text in {"membership": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert core_count() == cores


def test_a_limit_on_addresses_is_named():
    script = """
        import resource, nkcore as nk
        nk.zeros(1, device="cpu").synchronize()
        most = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 28)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        try:
            nk.empty(1 << 29, "u1", device="cpu")
        except nk.OutOfMemoryError as error:
            print(error)
    """
    assert "`ulimit -v`" in run_script(script, NKCORE_DEVICE="cpu")


def test_another_system_is_refused_by_name():
    result = python("-c", "import sys; sys.platform = 'win32'; import nkcore")
    assert "ImportError: nkcore needs Linux" in result.stderr


def test_a_limit_on_the_size_of_files_is_named():
    script = """
        import resource, nkcore as nk
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 26, 1 << 26))
        try:
            nk.empty(1 << 27, "u1", device="cpu")
        except nk.DeviceError as error:
            print(error)
    """
    assert "`ulimit -f`" in run_script(script, NKCORE_DEVICE="cpu")


def talk():
    with nk.Channel.listen("name") as listener, nk.Channel.connect("name") as near:
        with pytest.raises(ValueError, match="in use"):
            nk.Channel.listen("name")
        near.send(1)
        with listener.accept(60) as far:
            assert far.recv(60) == 1


@pytest.fixture
def sockets(monkeypatch):
    """A short directory, which this process's own socket does not end up in."""
    with nk.share(nk.empty(1), f"machines-{os.getpid()}"), tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("NKCORE_SOCKET_DIR", folder)
        yield folder


def test_the_chosen_directory_may_be_a_link(sockets, monkeypatch, tmp_path):
    (tmp_path / "scratch").symlink_to(sockets)
    monkeypatch.setenv("NKCORE_SOCKET_DIR", str(tmp_path / "scratch"))
    talk()


def test_the_default_directory_may_not_be_a_link(sockets, monkeypatch, tmp_path):
    (tmp_path / f"nkcore-{os.geteuid()}").symlink_to(sockets)
    monkeypatch.delenv("NKCORE_SOCKET_DIR")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(nk.PeerError, match="only you can enter"):
        talk()


def test_only_a_long_directory_needs_proc(sockets, monkeypatch):
    long = f"{sockets}/é {'x' * 120}"
    monkeypatch.setenv("NKCORE_SOCKET_DIR", long)
    talk()
    monkeypatch.setattr(directory, "_DESCRIPTORS", f"{sockets}/missing")
    with pytest.raises(nk.PeerError, match="a shorter directory"):
        talk()
    monkeypatch.setenv("NKCORE_SOCKET_DIR", sockets)
    talk()


def test_with_nowhere_to_write_sharing_names_its_variable(monkeypatch):
    def gettempdir():
        raise FileNotFoundError("No usable temporary directory found")

    monkeypatch.delenv("NKCORE_SOCKET_DIR", raising=False)
    monkeypatch.setattr(tempfile, "gettempdir", gettempdir)
    with pytest.raises(nk.PeerError, match="set NKCORE_SOCKET_DIR"):
        nk.Channel.listen("name")
