"""The hospital's side: what may leave, and the one function through which it leaves."""

import dopafed_common  # noqa: F401  It turns off Flower's telemetry before anything imports Flower.
