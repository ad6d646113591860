"""The devices that run a step. Each implements one protocol."""
