# SHIM
from dopafed_common.data.masks.canvas import TOLERANCE as TOLERANCE
from dopafed_common.data.masks.canvas import Plane as Plane
from dopafed_common.data.masks.canvas import lay as lay
from dopafed_common.data.masks.canvas import on_grid as on_grid
