"""Checks and times two public numba-cuda programs, unchanged, against their own CPU versions.

pip install stumpy warprnnt_numba
python tests/numba_cuda_programs.py             # under numba-cuda, on a GPU
nkcore run tests/numba_cuda_programs.py         # under nkcore
"""

import statistics
import time

import numpy as np
import stumpy
import torch
from numba import cuda
from warprnnt_numba import RNNTLossNumba
from warprnnt_numba.rnnt_loss.utils import rnnt_helper
from warprnnt_numba.rnnt_loss.utils.cuda_utils.gpu_rnnt import GPURNNT

HAS_GPU = cuda.get_current_device().uuid.startswith("GPU")


def timed(name, work):
    result, samples = work(), []
    for _ in range(5):
        start = time.perf_counter()
        work()
        cuda.synchronize()
        samples.append(time.perf_counter() - start)
    print(f"{name}: {1000 * statistics.median(samples):.1f} ms")
    return result


def matrix_profile():
    series = np.random.default_rng(0).random(2000)
    ours, theirs = (
        timed("gpu_stump", lambda: stumpy.gpu_stump(series, 50)),
        stumpy.stump(series, 50),
    )
    np.testing.assert_allclose(ours[:, 0].astype(float), theirs[:, 0].astype(float), atol=1e-9)
    np.testing.assert_array_equal(ours[:, 1:], theirs[:, 1:])


def loss_and_gradients(acts, *rest):
    acts = acts.clone().requires_grad_()
    costs = RNNTLossNumba(blank=0, reduction="none")(acts, *rest)
    costs.sum().backward()
    return costs.detach().cpu(), acts.grad.cpu()


def by_its_kernels(acts, labels, lengths, label_lengths):
    """Its front door takes the kernels only for `torch.cuda`, so this is the class behind it."""
    batch, steps, places, letters = acts.shape
    room = torch.zeros(rnnt_helper.get_workspace_size(steps, places, batch, gpu=True)[0])
    loss = GPURNNT(batch, steps, places, letters, room, 0, 0.0, 0.0, 1, cuda.default_stream())
    costs, grads = torch.zeros(batch), torch.zeros_like(acts)
    loss.cost_and_grad(acts.view(-1), grads.view(-1), costs, labels, label_lengths, lengths)
    return costs, grads


def transducer_loss():
    torch.manual_seed(0)
    lengths = [torch.tensor(each, dtype=torch.int32) for each in ([40, 33, 20, 40], [9, 4, 9, 7])]
    inputs = torch.randn(4, 40, 10, 64), torch.randint(1, 64, (4, 9), dtype=torch.int32), *lengths
    work, placed = by_its_kernels, inputs
    if HAS_GPU:
        work, placed = loss_and_gradients, [each.cuda() for each in inputs]
    ours = timed("warprnnt_numba", lambda: work(*placed))
    torch.testing.assert_close(ours, loss_and_gradients(*inputs), atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    matrix_profile()
    transducer_loss()
    print("both match their CPU versions")
