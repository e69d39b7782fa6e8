"""Sphinx's settings for the manual as a searchable site. From the project's root, run:

sphinx-build --fail-on-warning --conf-dir docs . site
"""

project = "dopafed"
extensions = ["myst_parser"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/index.rst", "docs/*.md", "docs/reference/*.md"]
exclude_patterns = [".*", "site", "runs", "tests"]
root_doc = "docs/index"
html_theme = "furo"
html_title = "dopafed"
html_show_copyright = False
myst_heading_anchors = 4
nitpicky = True
# The pages are also read as plain Markdown, where csv and text are fine names for a block.
suppress_warnings = ["misc.highlighting_failure"]
