"""The embedded engine: the Julia package in a child process, connected by pipes."""
