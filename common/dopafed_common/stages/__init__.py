"""The kinds of private sum that a study can consist of.

`design` says what a study learns, and `table` has the kinds of stage that follow from that. A hospital has a
contribution for each kind, and the server an aggregator.
"""
