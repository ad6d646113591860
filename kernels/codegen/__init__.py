"""What becomes machine code on either device, and the disk cache that keeps it."""
