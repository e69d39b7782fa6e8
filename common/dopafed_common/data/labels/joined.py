# SHIM
from dopafed_common.data.labels.guesses import lists_of_findings as lists_of_findings
from dopafed_common.data.labels.guesses import without_joined_labels as without_joined_labels
