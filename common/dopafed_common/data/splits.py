# SHIM
from dopafed_common.data.listing import TEST_SHARE as TEST_SHARE
from dopafed_common.data.listing import seeded_draw as seeded_draw
from dopafed_common.data.listing import with_splits as with_splits
