# SHIM
from dopafed_common.data.labels.references import ExampleFilter as Sieve  # noqa
from dopafed_common.data.labels.references import is_mask as is_mask
from dopafed_common.data.labels.references import kind_by_name as kind_by_name
from dopafed_common.data.labels.references import without_mask_words as without_mask_words
