"""The hospital's PACS, at both ends: `pull` fetches the exams that a table names, and `store` sends a model's answers.

Only the operator's commands come here. A running node cannot import this package, so no study can cause a query.
`archive` says what a PACS can do, `dicomweb` and `dimse` speak its two protocols, and `access` chooses between them.
"""
