"""Pools, and the life of one allocation."""
