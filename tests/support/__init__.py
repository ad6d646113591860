"""What the tests share: the reference, the devices, and the emulated GPU."""
