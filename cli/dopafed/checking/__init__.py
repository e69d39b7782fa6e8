"""`data check`."""
