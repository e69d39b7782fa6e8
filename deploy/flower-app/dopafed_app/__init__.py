"""The installed dopafed, as a Flower App."""
