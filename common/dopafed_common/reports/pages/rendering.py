# SHIM
from dopafed_common.reports.rendering import POLICY as POLICY
from dopafed_common.reports.rendering import render as render
