"""How an example's files become what a network takes.

`reader` has the one path: an example's type cuts it into instances, an `Input` makes an array of each, and a `pooling`
joins those. `kinds` has the inputs that are pooled: pixels, a backbone's features and its tokens. Those of
`segmentation` keep the slices apart, and the `field_of_view` needs only headers.

An `embedder` passes one instance at a time through a frozen network, and keeps the result in the `cache`. `backbones`
finds, checks and loads those networks. `fixed_features` and `summaries` describe an input without any training.
`machine` holds the settings of one computer, which are no part of a study.
"""
