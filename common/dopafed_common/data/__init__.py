"""A dataset on disk, as a list of labelled records and as decoded pictures.

`listing` makes `records` from a label file, class folders or an archive, with the help of `labels` and the operator's
`reading`. The table in `per` says whether a record is an image or one of the `exams`, and how its files fall into
`pieces`, each of which gives the `views` that a network sees. `classes` matches the labels to a study's, and `identity`
checks that each id means one person. `images` decodes a file through `decoding`, within the `limits` and one budget of
`memory`.
"""
