# SHIM
from dopafed_common.reports.scores import ABOUT_GAPS as ABOUT_GAPS
from dopafed_common.reports.scores import Rows as Rows
from dopafed_common.reports.scores import as_table as as_table
from dopafed_common.reports.scores import tables_of as tables_of
