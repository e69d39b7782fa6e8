# SHIM
from dopafed_common.reports.scores import in_words as in_words
