"""Pages that need no script and no network.

`report` fills the report's template from `account`, which says what happened, and from `scores` and `charts`.
`rendering` fills any template, and escapes every value.
"""
