# SHIM
from dopafed_server.student.labels import margins as leads  # noqa
from dopafed_server.student.labels import signal_shares as signal_shares
from dopafed_server.student.labels import smoothed_margins as smoothed_leads  # noqa
