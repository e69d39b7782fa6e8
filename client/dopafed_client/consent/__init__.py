"""The operator's decisions, and what they are shown in order to make them.

- Datasets: `datasets` adds, updates and moves one, after `identity` has checked its ids.
- Studies: `review` describes a proposal, `charges` prices it, and `approval` approves, declines and withdraws. `cards`
  has the hospitals that share the noise.
- Patients: `exclusion` takes them out, `uses` says which studies had them, and `patient_ids` reads their ids.
- The ledger: `allowance`, `statement` and `ledger_page` show it, and `export` signs and verifies it. `recovery` backs
  the home up and deals with a restore.

`outcomes` and `typed_values` have what the commands and the console share.
"""
