"""The operator's decisions, and what they are shown in order to make them.

`datasets` adds, updates and moves a dataset, after `identity` has checked its ids. `review` describes a proposed study,
`peers` marks which hospitals `cards` has trusted, and `charges` prices it. `approval` approves, declines and withdraws.
`exclusion` takes patients out, `uses` says which studies had them, and `settings` changes the policy. `allowance`,
`statement`, `ledger_page` and `export` show the ledger, `verifying` checks an export, and `backup` saves the home.
`outcomes` has the words that the commands and the console share.
"""
