"""`compare`: our method beside its baselines, in one process. It reads all the data, and nothing of it is private."""
