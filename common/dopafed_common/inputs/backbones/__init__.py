"""Pretrained vision networks from outside.

A study names a backbone by a `pin`. `files` finds the pinned files, and `settings` holds them to the table of allowed
`architectures`. Only then does `loading` build the network, which `embedding` turns into a function of one image.
"""
