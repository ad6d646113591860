"""Turn trees of arrays into checked tasks, and run the passes of a step over them."""
