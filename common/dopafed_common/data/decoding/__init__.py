"""From a file's bytes to the picture that a viewer would show."""
