"""What the server asks in each stage, and what it makes of the sums."""
