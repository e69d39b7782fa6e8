# SHIM
from dopafed_common.data.text import Cell as Cell
from dopafed_common.data.text import csv_for_excel as csv_for_excel
