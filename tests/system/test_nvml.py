"""The layer over NVML: against a made-up binding everywhere, and the real one on a GPU."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from support import PATIENCE, eventually, python, run_script

import nkcore as nk
from nkcore.system import DeviceEvents, SystemEvents, _nvml

ERRORS = ["Timeout", "GpuIsLost", "NotFound", "InvalidArgument", "NotSupported"]


@pytest.fixture
def nvml(monkeypatch):
    """cuda.bindings.nvml, with one GPU that gives the answers in `.events` and `.system`."""
    fake = mock.Mock(events=[], system=[])
    for name in ERRORS:
        setattr(fake, f"{name}Error", type(name, (Exception,), {}))

    def next_of(answers):
        answer = answers.pop(0) if answers else fake.TimeoutError()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def system_wait(handle, ms, size):
        events = [next_of(fake.system)] if fake.system else []
        if len(events) < size:  # As version 13.3 does.
            raise ValueError("cannot resize this array")
        return events

    fake.event_set_wait_v2 = lambda handle, ms: next_of(fake.events)
    fake.system_event_set_wait = system_wait
    fake.device_get_supported_event_types.return_value = 0x8 | 0x10 | 1 << 40
    fake.device_get_pci_info_v3.return_value.bus_id = "00000000:3B:00.0"
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvml", fake)
    monkeypatch.setattr(_nvml, "_sources", [])
    yield fake
    eventually(lambda: fake.shutdown.call_count == fake.init_v2.call_count)


def test_events_and_errors_are_translated(nvml):
    xid = SimpleNamespace(
        event_type=8, event_data=48, gpu_instance_id=2, compute_instance_id=0xFFFFFFFF
    )
    nvml.events += [xid, RuntimeError("Unknown Error"), nvml.GpuIsLostError()]
    with DeviceEvents("GPU-a") as events:
        event = events.wait(PATIENCE)
        assert event == nk.system.EventRecord("xid", 48, event.time, "00000000:3B:00.0", "GPU-a", 2)
        for text in ("Unknown Error", "GPU-a is lost", "GPU-a is lost"):
            with pytest.raises(nk.DeviceError, match=text):
                events.wait(PATIENCE)
    assert nvml.device_register_events.call_args.args[1] == 0x18
    eventually(lambda: nvml.event_set_free.call_count == 1)


def test_a_system_event_names_its_bus(nvml):
    nvml.system += [SimpleNamespace(event_type=bit, gpu_id=0x1_3B_02) for bit in (1, 2)]
    with SystemEvents() as events:
        seen = [events.wait(PATIENCE) for _ in range(2)]
    assert [event.kind for event in seen] == ["unbind", "bind"]
    assert seen[0].pci_bus_id == "00000001:3B:02.0"


def test_a_failed_registration_leaves_nothing_behind(nvml):
    nvml.device_register_events.side_effect = RuntimeError("Insufficient Permissions")
    with pytest.raises(nk.DeviceError, match="GPU-a: Insufficient Permissions"):
        DeviceEvents("GPU-a")
    assert nvml.event_set_free.call_count == 1


def test_no_driver_is_a_clear_error(nvml):
    nvml.init_v2.side_effect = OSError("no libnvidia-ml")
    with pytest.raises(nk.DeviceError, match=r"no libnvidia-ml.*nvidia-smi"):
        SystemEvents()
    nvml.init_v2.reset_mock()


def test_no_bindings_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(_nvml, "_sources", [])
    for module in ("cuda.bindings.nvml", "pynvml"):
        monkeypatch.setitem(sys.modules, module, None)
    for make in (DeviceEvents, SystemEvents):
        with pytest.raises(nk.DeviceError, match="pip install nvidia-ml-py"):
            make()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("used", "hidden"), [("cuda.bindings.nvml", "pynvml"), ("pynvml", "cuda.bindings.nvml")]
)
def test_real_sets_open_without_a_context_and_time_out(used, hidden):
    pytest.importorskip(used)
    printed = run_script(f"""
        import ctypes, sys, threading
        sys.modules[{hidden!r}] = None
        import nkcore as nk

        with nk.system.DeviceEvents() as everything:  # Other programs cause the common kinds.
            rare = [kind for kind in everything.kinds if kind not in ("clock", "pstate", "xid")]
        gpu = nk.system.DeviceEvents(kinds=rare[0])
        sets = gpu, nk.system.SystemEvents(), nk.system.SystemEvents()
        for events in sets:
            try:
                events.wait(0.05)
            except TimeoutError:
                print("idle")
        try:
            nk.system.DeviceEvents("GPU-00000000-0000-0000-0000-000000000000")
        except nk.DeviceError as error:
            print(gpu.device_uuid in str(error))
        with nk.system.DeviceEvents(gpu.device_uuid) as by_uuid:
            assert by_uuid.kinds == everything.kinds
        flags, active = ctypes.c_uint(), ctypes.c_int(-1)
        ask = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
        ask(0, ctypes.byref(flags), ctypes.byref(active))
        print(active.value, gpu.device_uuid == nk.device().uuid)

        for events in sets:  # A failure to free one would print a warning.
            events.close()
        for thread in threading.enumerate():
            if thread.name == "nkcore-nvml":
                thread.join()
    """)
    assert printed.split() == ["idle", "idle", "idle", "True", "0", "True"]


@pytest.mark.gpu
def test_the_monitor_watches_the_real_gpu(device):
    result = python("-m", "nkcore", "monitor", "--timeout", "0.1")
    assert result.returncode == 0
    assert f"watching {device.uuid}" in result.stderr
