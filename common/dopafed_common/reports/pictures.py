# SHIM
from dopafed_common.reports.result import ReportImages as AttentionPictures  # SHIM  # noqa
