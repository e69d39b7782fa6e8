"""Who is who.

A hospital signs with the identity key in `keys`. It first reaches the server with an invitation. `certificates` reads
those, their addresses and the stored TLS keys.
"""
