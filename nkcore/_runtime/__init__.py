"""The state of each device and stream, and the threads that tend it."""
