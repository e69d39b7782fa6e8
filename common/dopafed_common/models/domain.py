# SHIM
from dopafed_common.models.description import BLANK_WARNING as BLANK_WARNING
from dopafed_common.models.description import MODALITY_PATTERN as MODALITY_PATTERN
from dopafed_common.models.description import UNKNOWN_DOMAIN as UNKNOWN_DOMAIN
from dopafed_common.models.description import Appearance as Appearance
from dopafed_common.models.description import CentreSource as CentreSource
from dopafed_common.models.description import Domain as Domain
from dopafed_common.models.description import FieldOfView as FieldOfView
