"""Local web pages.

`hosting` serves an app on this machine: either `classifying`, which takes `uploads`, or the `live` report of a study.
"""
