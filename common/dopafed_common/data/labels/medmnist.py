# SHIM
from dopafed_common.data.labels.folders import from_archive as from_archive
