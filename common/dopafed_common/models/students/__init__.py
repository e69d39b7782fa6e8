"""The networks that learn from teachers' votes.

`table` lists them with their defaults, `networks` and `grid` build them, and `fitting` trains one in the ordinary way.
Two of them also serve as teachers inside a hospital.
"""
