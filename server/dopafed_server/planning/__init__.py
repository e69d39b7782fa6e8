"""From a researcher's plan to a study.

`own_images` reads the server's public and test images, and `voting_pool` chooses those that teachers vote on. `models`
describes the network, with the help of `tuning` and `checkpoint`. `budget` shares ε out among the stages, and
`proposal` puts it all together. `forecast` says beforehand whether the result can work.
"""
