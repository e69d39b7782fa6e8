"""Local web pages.

`hosting` serves an app on this machine: either `classifying` or the `live` report of a study. The first takes
`uploads`, sorts them into the series of one of the `exams`, gives `answers`, and remembers the `recent` ones.
"""
