"""The only code that knows of earlier releases: each stored format's version, and the steps that upgrade it.

Each step is a pure function from what an earlier release stored to today's shape. Hashes and signatures are checked on
the stored bytes, before any step is taken. `documents` has the studies, models, results and checksums, and
`ledger` has a node's ledger and its patients. docs/formats.md lists the formats.
"""
