"""Who is who.

A hospital signs with the identity key in `keys`, and first reaches the server's `address` with an `invite`. `loading`
reads stored keys and certificates, and names the one that is damaged.
"""
