# SHIM
from dopafed_server.run_folder import NO_TEST_SET as NO_TEST_SET
from dopafed_server.run_folder import Job as Job
