"""What needs no device: errors, units, dtypes, layouts and native code."""

from nkcore._base.closing import Closing
from nkcore._base.deadline import SLICE, Deadline, as_seconds
from nkcore._base.display import Displayed
from nkcore._base.dtypes import (
    DType,
    HostArray,
    as_dtype,
    encode,
    is_bfloat16,
    is_float8,
    is_ml_float,
    is_scalar,
)
from nkcore._base.errors import (
    ClosedError,
    DeviceError,
    Error,
    KernelError,
    LatchError,
    OrderingError,
    OutOfMemoryError,
    PeerError,
    closed,
    warn_cleanup,
    warn_without_raising,
)
from nkcore._base.layout import MAX_NDIM, Layout, dense_layout, merge_axes, overlapping
from nkcore._base.units import KiB, MiB, as_int, format_bytes, parse_bytes, round_up
