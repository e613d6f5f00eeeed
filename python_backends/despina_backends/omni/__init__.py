"""Omni models: one checkpoint that hears and sees, writes, and may speak."""
