"""The routines: the host code of a step, which is compiled because it runs once for each tensor."""
