"""Packing and launching the arguments of a user's kernel."""
