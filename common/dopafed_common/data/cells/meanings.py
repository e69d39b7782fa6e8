# SHIM
from dopafed_common.data.meanings import Meanings as Meanings
from dopafed_common.data.meanings import Unclear as Unclear
from dopafed_common.data.meanings import all_findings as all_findings
from dopafed_common.data.meanings import is_missing as is_missing
from dopafed_common.data.meanings import marks_among as marks_among
from dopafed_common.data.meanings import says_no as says_no
