"""The operator's decisions, and what they are shown in order to make them.

`review` describes a proposed study, and `peers` marks which hospitals are known. `approval` adds datasets, approves,
declines and withdraws. On the way, `census` and `reuse` find patients and pictures that have a cap already, `charges`
prices the study, and `selection` chooses its files. `exclusion` takes patients out, `uses` says which studies had them,
`moving` follows a dataset, and `settings` changes the policy. `statement`, `ledger_page` and `export` show the ledger,
and `verifying` checks an export. `outcomes` has the words that the commands and the console share.
"""
