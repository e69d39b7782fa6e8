"""The server's side of the connections.

`endpoint` serves gRPC over mutual TLS, and `grid` presents the hospitals' streams to the ServerApp as a Flower Grid.
"""
