"""Kernel functions: declaring them, calling them, and their use inside `@njit`."""
