# SHIM
from dopafed_common.data.instances import PLANES as PLANES
from dopafed_common.data.instances import Instance as View  # noqa: F401
from dopafed_common.data.instances import mosaic as mosaic
from dopafed_common.data.instances import spread as spread
from dopafed_common.data.instances import volume_instances as views_of  # noqa: F401
