"""The server's side: enrolment, rounds, and turning private sums into a model."""

import dopafed_common  # noqa: F401  It turns off Flower's telemetry before anything imports Flower.
