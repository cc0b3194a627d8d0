"""Automatic ordering: all work is queued, and all arrays are waited for, through here."""
