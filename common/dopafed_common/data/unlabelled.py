# SHIM
from dopafed_common.data.listing import one_exam as one_exam
from dopafed_common.data.listing import read_pool as read_pool
from dopafed_common.data.listing import unlabelled as unlabelled
