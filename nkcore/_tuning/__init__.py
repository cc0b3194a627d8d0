"""`nk.autotune`: tries a kernel's choices on copies, and launches the fastest that is right."""
