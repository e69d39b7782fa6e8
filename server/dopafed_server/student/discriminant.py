# SHIM
from dopafed_server.student.labels import DEFAULT_RECIPE as DEFAULT_RECIPE
from dopafed_server.student.labels import Discriminant as Discriminant
from dopafed_server.student.labels import Recipe as Recipe
