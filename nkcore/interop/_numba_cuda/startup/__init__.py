"""A folder for `PYTHONPATH`, by which `numba.cuda` is served in every Python that inherits it."""
