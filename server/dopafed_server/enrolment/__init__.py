"""Which hospitals may connect.

`home` is the server's folder. Its `authority` signs invitations and certificates, and its `registry` records who is
invited, enrolled or revoked. `cards` works out which of each other's cards the hospitals lack.
"""
