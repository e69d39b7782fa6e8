# SHIM
from dopafed_client.consent.statement import HEADER as HEADER
from dopafed_client.consent.statement import Told as Told
from dopafed_client.consent.statement import decisions as decisions
from dopafed_client.consent.statement import overruling_in_words as overruling_in_words
from dopafed_client.consent.statement import study_label as study_label
