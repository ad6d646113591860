"""How values are stored: the dtypes, rounding, and state that is quantized in blocks."""
