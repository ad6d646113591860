"""The CUDA back end. Nothing imports its modules until a buffer turns out to live on a GPU."""
