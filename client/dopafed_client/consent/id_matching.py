# SHIM
from dopafed_client.consent.patient_ids import IsKnown as IsKnown
from dopafed_client.consent.patient_ids import Matches as Matches
from dopafed_client.consent.patient_ids import known_pseudonyms as known_pseudonyms
from dopafed_client.consent.patient_ids import match_ids as match_ids
from dopafed_client.consent.patient_ids import matches_in_words as matches_in_words
from dopafed_client.consent.patient_ids import suggestion as suggestion
