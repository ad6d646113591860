"""Any array as an address, a dtype, a shape, strides, a device and a stream."""
