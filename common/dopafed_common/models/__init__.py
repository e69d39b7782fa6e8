"""Networks, their inputs, and the saved classifier."""
