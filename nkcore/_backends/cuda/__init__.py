"""NVIDIA GPUs. Only `driver` can be imported without the CUDA extras."""
