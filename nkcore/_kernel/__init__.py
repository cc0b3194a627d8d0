"""The public kernels, with their arguments and launches. Stored pickles name these here."""

from nkcore._kernel.core import Kernel, _unpickle, kernel
from nkcore._kernel.info import KernelInfo
from nkcore._kernel.launch import Launch, _NoThreads
