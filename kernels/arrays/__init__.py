"""Describe any array by its address, dtype, shape, strides, device and stream."""
