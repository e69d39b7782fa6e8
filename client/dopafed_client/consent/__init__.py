"""The operator's decisions, and what they are shown in order to make them.

`review` describes a proposed study, and `peers` marks which hospitals are known. `approval` adds datasets, approves and
withdraws. On the way, `census` and `reuse` find patients and pictures that have a cap already, `charges` prices the
study, and `selection` chooses its files. `statement` and `ledger_page` show the ledger, and `settings` changes its
policy.
"""
