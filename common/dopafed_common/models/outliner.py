# SHIM
from dopafed_common.models.segmenter import Segmenter as Outliner  # noqa
