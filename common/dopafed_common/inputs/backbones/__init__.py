"""Pretrained vision networks from outside.

A study names a backbone by a `pin`, which has a hash and one of the `kinds`. `files` finds the pinned files, and the
kind checks them against what it allows. Only then does the kind build a network, which gives `states`. `embedding`
makes features or tokens of those, for one image at a time.

For transformers' own networks, `settings` holds the files to the table of `architectures`, `scaling` and `readouts`
follow each family's authors, and `loading` builds the network. Each other kind has a package of its own.
"""
