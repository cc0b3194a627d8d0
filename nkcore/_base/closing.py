"""`with` for anything that has `close()` and `closed`."""

from typing import Self

from nkcore._base.errors import closed


class Closing:
    __slots__ = ()

    @property
    def closed(self) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self.closed:
            raise closed(type(self).__name__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
