# SHIM
from dopafed_common.reports.result import OwnReleases as OwnReleases
from dopafed_common.reports.result import Stretch as Stretch
