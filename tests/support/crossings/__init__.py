"""A seeded state machine that crosses algorithms, formats and features."""
