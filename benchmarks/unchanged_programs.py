"""Checks a public numba-cuda program against its own CPU version, and prints its time.

pip install stumpy warprnnt_numba
nkcore run benchmarks/unchanged_programs.py stumpy    # or warprnnt_numba
"""

import sys
from typing import Any

import numpy as np
from numba import cuda
from unchanged_script import median_seconds


def matrix_profile() -> float:
    import stumpy

    series = np.random.default_rng(0).random(2000)
    ours, theirs = stumpy.gpu_stump(series, 50), stumpy.stump(series, 50)
    np.testing.assert_allclose(ours[:, 0].astype(float), theirs[:, 0].astype(float), atol=1e-9)
    np.testing.assert_array_equal(ours[:, 1:], theirs[:, 1:])
    return median_seconds(lambda: stumpy.gpu_stump(series, 50))


def loss_and_gradients(acts: Any, *rest: Any) -> tuple[Any, Any]:
    from warprnnt_numba import RNNTLossNumba

    acts = acts.clone().requires_grad_()
    costs = RNNTLossNumba(blank=0, reduction="none")(acts, *rest)
    costs.sum().backward()
    return costs.detach().cpu(), acts.grad.cpu()


def by_its_kernels(acts: Any, labels: Any, lengths: Any, label_lengths: Any) -> tuple[Any, Any]:
    """`RNNTLossNumba` uses the kernels only for CUDA tensors, so this is the class behind it."""
    from warprnnt_numba.rnnt_loss.utils import rnnt_helper
    from warprnnt_numba.rnnt_loss.utils.cuda_utils.gpu_rnnt import GPURNNT

    batch, steps, places, letters = acts.shape
    room = acts.new_zeros(rnnt_helper.get_workspace_size(steps, places, batch, gpu=True)[0])
    loss = GPURNNT(batch, steps, places, letters, room, 0, 0.0, 0.0, 1, cuda.default_stream())
    costs, grads = acts.new_zeros(batch), acts.new_zeros(acts.shape)
    loss.cost_and_grad(acts.view(-1), grads.view(-1), costs, labels, label_lengths, lengths)
    return costs, grads


def transducer_loss() -> float:
    import torch

    torch.manual_seed(0)
    lengths = [torch.tensor(each, dtype=torch.int32) for each in ([40, 33, 20, 40], [9, 4, 9, 7])]
    inputs = torch.randn(4, 40, 10, 64), torch.randint(1, 64, (4, 9), dtype=torch.int32), *lengths
    work, placed = by_its_kernels, inputs
    if cuda.get_current_device().uuid.startswith("GPU"):
        work, placed = loss_and_gradients, [each.cuda() for each in inputs]
    torch.testing.assert_close(work(*placed), loss_and_gradients(*inputs), atol=1e-4, rtol=1e-4)
    return median_seconds(lambda: work(*placed))


if __name__ == "__main__":
    print({"stumpy": matrix_profile, "warprnnt_numba": transducer_loss}[sys.argv[1]]())
