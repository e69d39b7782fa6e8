# SHIM
from dopafed_client.consent.patient_ids import checked_ids as checked_ids
from dopafed_client.consent.patient_ids import read_ids as read_ids
