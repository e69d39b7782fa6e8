# SHIM
from dopafed_common.formats.ledger import CENSUS_FOLDER as CENSUS_FOLDER
from dopafed_common.formats.ledger import File as File
from dopafed_common.formats.ledger import census_name as census_name
from dopafed_common.formats.ledger import upgraded_patients as upgraded_patients
