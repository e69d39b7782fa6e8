# SHIM
from dopafed_common.data.meanings import EITHER as EITHER
from dopafed_common.data.meanings import Numbers as Numbers
from dopafed_common.data.meanings import decimal_mark_warnings as doubts_about_marks  # noqa
