"""Local web pages: the `live` report of a running study, and `classifying`, which is the app of `serve`.

That app takes `uploads`, sorts them into series, and gives `answers`, of which it remembers the recent ones.
"""
