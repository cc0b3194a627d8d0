"""The public kernels, with their arguments and launches. Stored pickles name these here."""

from nkcore._kernel.core import Kernel, KernelInfo, Launch, _NoThreads, _unpickle, kernel
