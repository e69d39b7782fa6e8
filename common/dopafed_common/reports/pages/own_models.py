# SHIM
from dopafed_common.reports.adaptation import adaptation_page as adaptation_page
from dopafed_common.reports.adaptation import adaptation_summary as adaptation_summary
from dopafed_common.reports.adaptation import by_hospital as by_hospital
