"""Who is who.

A hospital signs with the identity key in `keys`. It first reaches the server's `address` with an invitation, and
`certificates` reads those and the stored TLS keys.
"""
