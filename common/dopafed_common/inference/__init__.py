"""Using a finished model: predict, evaluate, calibrate and export."""
