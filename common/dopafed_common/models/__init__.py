"""The networks that studies train, and the saved classifier.

`families` is the table of model families, with each one's defaults and what it cannot be combined with. A study
describes its choice in a `spec`. From that description alone, `networks` builds a `model`, with the help of `tunable`
and `segmenter`; `students` builds those that learn from votes. `classifier` is a trained network with all that it needs
to read image files, and its file carries a `description`.
"""
