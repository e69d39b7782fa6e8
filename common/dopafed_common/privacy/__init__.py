"""The mathematics that the guarantee rests on. It does no I/O, needs no torch, and knows no stage by name.

The mechanism, in the order of a release:

- `stage` describes some identical private sums. A hospital runs and accounts the same object.
- `assignment` groups records into patients, and gives each patient a split and a teacher.
- `exact` is arithmetic whose result for one patient does not depend on the rest of a batch.
- `integers` clips and adds the patients' vectors, and states the sum's sensitivity.
- `noise` has all the randomness: a cipher stream, the Poisson sample and the discrete Gaussian.
- `masks` hides one hospital's noisy sum from the server.

The claim:

- `accounting` turns a study's stages into ε, and a budget into noise.
- `composition` computes and composes the privacy loss distributions of sampled rounds.
- `rules` adds up a patient's studies under their lifetime cap.
"""
