# SHIM
from dopafed_client.catalogue.skipped import keep_problems as keep_problems
from dopafed_client.catalogue.skipped import kept_problems as kept_problems
from dopafed_client.catalogue.skipped import problems_of as problems_of
