"""A dataset on disk, as rows, as a study's examples and as the instances that a network sees.

`listing` reads a label file, class folders or an archive into the rows of `records`, with the help of `labels` and the
operator's `read_options`. `identity` checks that each id means one person, and `inspection` that each file can be
decoded. All of that looks at the whole dataset, and may stop.

`examples` turns rows into a study's examples one patient at a time, and `categories` places each example among the
study's classes and groups. An example is a bag of one or more `instances` with declared `channels`. The table in
`example_types` says which files make an example, and how they are cut into instances.
"""
