# SHIM
from dopafed_common.reports.overlays import SHOWN as SHOWN
from dopafed_common.reports.overlays import attention_figures as pictures_of  # noqa
from dopafed_common.reports.overlays import beside_heat_map as picture  # noqa
from dopafed_common.reports.overlays import draw_attention as attention_picture  # noqa
