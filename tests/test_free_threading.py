"""In free-threaded Python, a thread starts with a copy of its starter's context."""

from support import python, run_script

# So that any Python behaves in that way.
INHERITING = """
    import contextvars, sys, threading, types
    names = [name for name in dir(sys.flags) if not name.startswith("_")]
    flags = {name: getattr(sys.flags, name) for name in names} | {"thread_inherit_context": 1}
    sys.flags = types.SimpleNamespace(**flags)
    import nkcore as nk

    def thread_for(target):
        return threading.Thread(target=contextvars.copy_context().run, args=(target,))
"""


def test_a_thread_takes_no_mode_or_capture_from_its_starter():
    script = """
    import asyncio

    def is_strict():
        try:
            nk.zeros(1).copy(stream=nk.device().stream())
        except nk.OrderingError:
            return True
        return False

    async def in_a_task():
        return is_strict()

    with nk.ordering("strict"):
        thread = thread_for(lambda: print(is_strict()))
        thread.start()
        thread.join()
        print(is_strict(), asyncio.run(in_a_task()))

    x = nk.zeros(1, "i4")
    with nk.capture(nk.device().stream()):
        thread = thread_for(lambda: print(x.item()))
        thread.start()
        thread.join()
    """
    assert run_script(INHERITING + script).split() == ["False", "True", "True", "0"]


def test_our_threads_forget_the_warning_filters_that_they_started_under():
    script = """if True:
        import threading, warnings
        from nkcore._base.errors import warn_without_raising

        def serve():
            left.wait()
            warn_without_raising("a leak")

        left = threading.Event()
        with warnings.catch_warnings(action="ignore"):
            threading.Thread(target=serve, name="nkcore-service").start()
        left.set()
    """
    assert "CleanupWarning: a leak" in python("-c", script).stderr
