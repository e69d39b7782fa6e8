# SHIM
from dopafed_client.catalogue.stored import NewPath as NewPath
from dopafed_client.catalogue.stored import by_content as by_content
from dopafed_client.catalogue.stored import by_folder as by_folder
from dopafed_client.catalogue.stored import changed_and_renamed as changed_and_renamed
from dopafed_client.catalogue.stored import changes_of_layout as changes_of_layout
from dopafed_client.catalogue.stored import moved_image as moved_image
from dopafed_client.catalogue.stored import moved_list as moved_list
