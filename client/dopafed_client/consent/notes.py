# SHIM
from dopafed_client.consent.patient_ids import note_of as note_of
from dopafed_client.consent.patient_ids import refuse_given_id as refuse_given_id
from dopafed_client.consent.patient_ids import refuse_id as refuse_id
from dopafed_client.consent.patient_ids import refuse_known_id as refuse_known_id
