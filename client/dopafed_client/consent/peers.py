# SHIM
from dopafed_client.consent.cards import CHANGED as CHANGED
from dopafed_client.consent.cards import fingerprints as fingerprints
from dopafed_client.consent.cards import missing_cards as missing_cards
