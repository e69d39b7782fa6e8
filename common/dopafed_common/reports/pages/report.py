# SHIM
from dopafed_common.reports.report import files_for_a_paper as files_for_a_paper
from dopafed_common.reports.report import report as report
