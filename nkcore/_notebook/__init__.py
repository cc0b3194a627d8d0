"""What a notebook shows, and its magics. Nothing in here is loaded until it is used."""

from typing import Any


def load_ipython_extension(ipython: Any) -> None:
    """`%load_ext nkcore` adds `%nk_memory`, `%nk_timeit` and `%%nk_trace`.

    From then on, interrupting a cell releases the latches that it took.
    """
    from nkcore._notebook import magics

    magics.install(ipython)
