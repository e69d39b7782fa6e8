"""From a researcher's plan to a study.

`own_images` reads the server's public and test images. `models` describes the network, which `earlier` may take from a
finished run. `proposal` shares ε out among the stages and puts it all together, and `forecast` says beforehand whether
the result can work. `domain` works out which inputs the finished model answers for.
"""
