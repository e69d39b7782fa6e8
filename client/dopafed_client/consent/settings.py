# SHIM
from dopafed_client.consent.approval import change_policy as change_policy
from dopafed_client.consent.recovery import confirm_exclusions as confirm_exclusions
from dopafed_client.consent.recovery import enter_spending as enter_spending
from dopafed_client.consent.recovery import mark_restored as mark_restored
