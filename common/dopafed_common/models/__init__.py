"""The networks that studies train, and the saved classifier.

`families` is the table of model families, with each one's defaults and what it cannot be combined with. A researcher
chooses one through `plan`, and a study describes the result in a `spec`. From that description alone, `networks` builds
the network. `classifier` is a trained network with all that it needs to read image files, and its
`domain` says which inputs it gives no answer for.
"""
