# SHIM
from dopafed_client.boundary.vector_sources import ExcludingSource as ExcludingWalk  # noqa
from dopafed_client.boundary.vector_sources import PatientSource as PatientWalk  # noqa
from dopafed_client.boundary.vector_sources import RemainingSource as RemainingWalk  # noqa
from dopafed_client.boundary.vector_sources import TeacherSource as TeacherWalk  # noqa
from dopafed_client.boundary.vector_sources import VectorSource as Walk  # noqa
from dopafed_client.boundary.vector_sources import vectors_of as vectors_of
