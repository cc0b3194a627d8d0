"""The public kernels, with their arguments and launches. Stored pickles name these here."""

from nkcore._kernel.core import Kernel, Launch, _NoThreads, _unpickle, kernel
from nkcore._kernel.info import KernelInfo
