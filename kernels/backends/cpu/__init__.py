"""The CPU back end: one vectorised loop, and the threads that share its chunks."""
