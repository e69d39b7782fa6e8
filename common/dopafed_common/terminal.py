"""Showing other people's text in a terminal."""


def harmless(line: str) -> str:
    """A file's name must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
