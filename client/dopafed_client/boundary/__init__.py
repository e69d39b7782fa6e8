"""Everything in a hospital that the privacy bound rests on. docs/privacy.md gives the order to read it in.

Start with `release`, the only way out. It asks the `ledger` whether the round is open, takes one vector for each
patient, and clips, sums, noises and masks them. The other modules each support one of its claims:

- No round is answered twice, and no patient exceeds a cap. The `ledger` keeps its `entries` in a hash `chain`,
  `standing` says which entry may follow, and `caps` does so for budgets.
- A patient's vector depends on no other patient. `preparation` builds each stage's source of vectors from the `cohort`
  that an approval's `file_list` names, and leaves out excluded patients by their `pseudonyms`. A contribution is given
  one patient at a time. Each module that puts patients into one batch says why they cannot affect each other.
  A `cluster` may do the `embedding`, if its workers agree in their `rounding`.
- Time tells nothing. `pacing` does all work on patients in windows whose lengths come from trials on blank input.
  Images are embedded before a study is approved, and the room that a full dataset would take is reserved.
"""
