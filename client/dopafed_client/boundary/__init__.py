"""Everything in a hospital that the privacy bound rests on. docs/privacy.md gives the order to read it in.

`release` is the only way out. It asks the `ledger` whether the round is open and the `roster` who is in it, takes one
vector for each patient from a `walk`, and clips, sums, noises and masks them. `preparation` makes the walks from the
`cohort` that an approval's `file_list` names. A walk hands one patient at a time to a contribution, except in
`head_batches` and `cnn_batches`, which each say why the patients in a batch cannot affect each other. A walk leaves out
excluded patients by their `pseudonyms`. The ledger keeps its `entries` in a hash `chain`, adds them up to its
`standing`, holds studies to their `caps`, and notes the round that was `begun`.

`pacing` hides how long any of this takes, in windows whose lengths come from trials on `blanks`. The `embedding` of a
study's images comes before its approval, and a `reserve` holds the room that a full dataset would take.
"""
