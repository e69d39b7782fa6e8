# SHIM
from dopafed_client.consent.export import Export as Export
from dopafed_client.consent.export import read_export as read_export
from dopafed_client.consent.export import verified as verified
from dopafed_client.consent.export import verify as verify
