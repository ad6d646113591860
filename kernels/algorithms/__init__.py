"""One file per algorithm: its coefficients, its rule, and the function that declares its options."""
