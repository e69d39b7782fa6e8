# SHIM
from dopafed_common.display import as_text as as_text
from dopafed_common.display import harmless as harmless
