"""Local web pages: `serve`, and the live report."""
