# SHIM
from dopafed_common.data.meanings import agreed as agreed
from dopafed_common.data.meanings import detail_reader as detail_reader
