"""Configs, state dicts and checkpoint files."""
