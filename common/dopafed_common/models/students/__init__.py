"""The networks that learn from teachers' votes.

`networks` and `grid` build the kinds that `student_kinds` lists, and `fitting` trains one in the ordinary way. Two of
them also serve as teachers inside a hospital.
"""
