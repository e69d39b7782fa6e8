# SHIM
from dopafed_client.consent.recovery import save_backup as save_backup
from dopafed_client.consent.recovery import write_backup as write_backup
