"""Ctrl-C, on any line. `python tests/interrupting.py 1000` is the long form."""

from interrupting import LOOPS
from support import ROOT, python, run_script


def test_real_interrupts_leave_the_process_whole():
    result = python(ROOT / "tests" / "interrupting.py", 40, "seed")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("whole after 40 interrupts") == len(LOOPS)


def test_every_wait_can_be_interrupted():
    printed = run_script("""
        import asyncio, signal, time, numpy as np, nkcore as nk
        stream, a = nk.device().stream(), nk.zeros(4)
        ours, theirs = nk.Channel.pair()
        listener = nk.Channel.listen(f"waits-{time.time_ns()}")
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        async def awaiting():
            await a

        waits = [
            stream.synchronize, nk.device().synchronize, a.to_numpy, a[0].item,
            lambda: bool(nk.compare(a, 0)), lambda: asyncio.run(awaiting()), ours.recv,
            listener.accept, lambda: nk.attach("nobody-shares-this", timeout=100),
            lambda: nk.Channel.connect("nobody-listens-here", timeout=100),
            lambda: nk.timeit(lambda: time.sleep(100)),
        ]
        nk.compare(a, 0)
        for wait in waits:
            with nk.Latch(stream, timeout=8) as latch:  # It would end a wait that is deaf.
                nk.fill(a, 0, stream=stream)
                if wait is waits[-1]:
                    latch.release()
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                start = time.monotonic()
                try:
                    wait()
                except KeyboardInterrupt:
                    print(time.monotonic() - start < 8)
    """)
    assert printed.split() == ["True"] * 11


def test_other_code_sees_its_own_handlers():
    printed = run_script("""
        import asyncio, os, signal, nkcore as nk
        nk.zeros(1)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        seen = []
        handler = lambda *_: seen.append(1)
        print(signal.signal(signal.SIGINT, handler) is signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
        print(signal.signal(signal.SIGINT, signal.default_int_handler) is handler, seen == [1])

        async def main():
            asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGINT)
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                print(True)

        asyncio.run(main())
    """)
    assert printed.split() == ["True"] * 5


def test_any_handlers_exception_waits_for_the_step_that_it_lands_in():
    printed = run_script("""
        import signal, sys, nkcore as nk

        class Signalling(nk.MemoryResource):
            device, kind = nk.device(), "device"

            def allocate(self, nbytes, stream):
                signal.raise_signal(signal.SIGTERM)
                print("allocated")
                return self.device.memory.allocate(nbytes, stream)

            def deallocate(self, ptr, nbytes, stream):
                self.device.memory.deallocate(ptr, nbytes, stream)

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        try:
            nk.empty(4, memory=Signalling())
            print("went on")
        except SystemExit as exit:
            print(exit.code)
        nk.reclaim()
        print(nk.device().memory.stats().live)
    """)
    assert printed.split() == ["allocated", "3", "0"]


def test_ctrl_c_reaches_the_handler_that_is_set_when_it_lands():
    printed = run_script("""
        import signal, nkcore as nk

        class Signalling(nk.MemoryResource):
            device, kind = nk.device(), "device"

            def allocate(self, nbytes, stream):
                signal.raise_signal(signal.SIGINT)
                print("allocated")
                return self.device.memory.allocate(nbytes, stream)

            def deallocate(self, ptr, nbytes, stream):
                self.device.memory.deallocate(ptr, nbytes, stream)

        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        nk.empty(4, memory=Signalling())
        nk.reclaim()
    """)
    assert printed.split() == ["allocated", "handled"]


def test_compiling_keeps_none_of_its_callers_arrays():
    printed = run_script("""
        import gc, weakref, nkcore as nk

        @nk.kernel(cache=False)
        def halve(a):
            a[0] = a[0] / 2

        def compile_with_a_temporary():
            a = nk.zeros(4)
            halve.ptx(a), halve[1, 1](a)
            return weakref.ref(a)

        gc.disable()
        print(compile_with_a_temporary()())
    """)
    assert printed.split() == ["None"]


def test_ctrl_c_is_put_off_also_if_another_thread_opened_the_device():
    printed = run_script("""
        import signal, threading, nkcore as nk

        class Signalling(nk.MemoryResource):
            kind = "device"

            def allocate(self, nbytes, stream):
                signal.raise_signal(signal.SIGINT)
                print("allocated")
                return self.device.memory.allocate(nbytes, stream)

            def deallocate(self, ptr, nbytes, stream):
                self.device.memory.deallocate(ptr, nbytes, stream)

        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        thread = threading.Thread(target=lambda: setattr(Signalling, "device", nk.device()))
        thread.start()
        thread.join()
        nk.empty(4, memory=Signalling())
        nk.reclaim()
    """)
    assert printed.split() == ["allocated", "handled"]
