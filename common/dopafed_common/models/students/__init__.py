"""The networks that learn from teachers' votes.

`networks` builds and trains the kinds that `families.STUDENTS` lists, and `grid` has their graph attention.
`bag_gat` is the student whose nodes are an example's instances.
"""
