"""The mathematics that the bound rests on. It does no I/O, needs no torch, and knows no stage by name.

A `stage` describes some identical private sums. For one of them, `integers` clips and adds the patients' vectors,
`noise` draws a hospital's share of the noise from a cipher `stream`, and `masks` hides the result from the server.
`assignment` groups records into patients and gives each patient a split and a teacher. `exact` is arithmetic whose
result does not depend on a batch. `accounting` turns stages into ε, with the help of `losses` and `composition`.
`rules` adds up the studies under a lifetime cap, for which `gaussian_cover` bounds a sampled study by a Gaussian one.
"""
