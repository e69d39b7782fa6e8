"""One round after another, with none asked twice.

`attendance` finds the hospitals that are ready, and leaves out those that keep failing. The `journal` records a round
before `private_sum` sends it and adds up the answers.
"""
