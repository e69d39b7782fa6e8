"""What a study predicts.

A `Task` turns labels into what the network should answer, says what the statistics count and what the evaluation
tallies, and scores predictions. `table` lists the tasks and reads which one a stored document names. `scores` has the
documents in which scores are kept, and `scoring`, `private_scoring` and `measures` have what the tasks share in working
them out.
"""
