# SHIM
from dopafed_common.data.files import IMAGES as IMAGES
from dopafed_common.data.files import archive_images as archive_images
from dopafed_common.data.files import archive_labels as archive_labels
from dopafed_common.data.files import is_archive as is_archive
from dopafed_common.data.files import is_archived_volume as is_archived_volume
from dopafed_common.data.files import is_in_archive as is_in_archive
from dopafed_common.data.files import read_archived as read_archived
