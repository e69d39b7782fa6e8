# SHIM
from dopafed_client.consent.outcomes import for_a_page as for_a_page
