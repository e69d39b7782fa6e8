"""Clipping, noise, masks and accounting. No torch and no I/O."""
