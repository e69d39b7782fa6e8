"""HTML pages. Each is one file with no script, and loads nothing."""
