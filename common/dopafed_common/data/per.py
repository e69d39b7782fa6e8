# SHIM
from dopafed_common.data.example_types import ANY as ANY
from dopafed_common.data.example_types import EXAM as EXAM
from dopafed_common.data.example_types import EXAMPLE_TYPES as PER  # noqa: F401
from dopafed_common.data.example_types import IMAGE as IMAGE
from dopafed_common.data.example_types import IMAGES as IMAGES
from dopafed_common.data.example_types import VOLUME as VOLUME
from dopafed_common.data.example_types import ExampleType as Per  # noqa: F401
from dopafed_common.data.example_types import ExampleTypeName as PerName  # noqa: F401
from dopafed_common.data.example_types import Scope as Scope
from dopafed_common.data.example_types import example_type_named as per_named  # noqa: F401
