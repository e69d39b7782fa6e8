"""The kinds of private sum that a study can consist of.

A `StageKind` says when a study has the stage, what its vector holds, whose patients it reads, how one patient can
change it, what it gets by default, and how a review describes it. `table` lists the kinds in the order in which they
run. A hospital has a contribution for each kind, and the server an aggregator.
"""
