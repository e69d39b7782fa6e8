# SHIM
from dopafed_common.identity.certificates import holder_name as holder_name
from dopafed_common.identity.certificates import load_certificate as load_certificate
from dopafed_common.identity.certificates import load_identity_key as load_identity_key
from dopafed_common.identity.certificates import load_tls_key as load_tls_key
from dopafed_common.identity.certificates import require_pair as require_pair
