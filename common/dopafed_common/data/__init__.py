"""A dataset on disk, as rows, as a study's examples and as decoded pictures.

`listing` reads a label file, class folders or an archive into `rows`, with the help of `labels` and the operator's
`reading`. `identity` checks that each id means one person. All of that looks at the whole dataset, and may stop.

`examples` turns rows into `records` one patient at a time, reading their `cells`. The table in `per` says whether a
record is an image or an exam, and how its files fall into `pieces`, each of which gives the `views` that a network
sees. `classes` matches the labels to a study's. `images` decodes a file through `decoding`, within the `limits` and one
budget of `memory`.
"""
