"""How an example's files become what a network takes.

`kinds` has the inputs: pixels, a backbone's features and its tokens. Each can be made per image, exam or volume.
`reader` decodes an example's views, passes each alone to the input's `embedder` if it has one, keeps the results in the
`cache`, and joins them. `backbones` finds, checks and loads the frozen networks.
`machine` holds the settings of one computer, which are no part of a study.
"""
