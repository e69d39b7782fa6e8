"""Vision transformers and ResNets that were saved by timm, in dopafed's own code.

`settings` checks config.json against a table of timm's names. `loading` then has `vit` or `resnet` lay out a network
from the shapes of the weights, so no setting can ask for more memory than the file fills, and every tensor must fit.
Neither network has dropout, or keeps anything of an image.
"""
