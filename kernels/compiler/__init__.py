"""The compiler of routines, the helpers for building LLVM IR, and the disk cache of compiled code."""
