"""How image files become what a network takes.

`kinds` has the inputs: pixels, a backbone's features and its tokens. `reader` decodes files, passes each image alone to
the input's `embedder` if it has one, and keeps the results in the `cache`. `backbones` finds, checks and loads the
frozen networks. `machine` holds the settings of one computer, which are no part of a study.
"""
