"""The routines: the host code of a step that is compiled, because it runs once for each tensor."""
