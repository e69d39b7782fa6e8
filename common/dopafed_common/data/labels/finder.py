# SHIM
from dopafed_common.data.labels.references import FileFinder as FileFinder
