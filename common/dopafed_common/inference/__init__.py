"""Using a finished model: `prediction`, `evaluation`, `calibration` and `export` each do one command's work."""
