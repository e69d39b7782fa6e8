"""What a study predicts.

A `Task` turns labels into what the network should answer, says what the statistics count and what the evaluation
tallies, and scores predictions. `table` lists the tasks and reads which one a stored document names. `single_label` and
`findings` share `of_classes`, and are tallied in a `confusion` matrix. `regression` is tallied by its `errors`, and
`segmentation` by its `overlaps`. `scores` and `figures` have the documents in which scores are kept, and `scoring`,
`private_scoring` and `measures` have what the tasks share in working them out.
"""
