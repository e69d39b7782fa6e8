# SHIM
from dopafed.commands.node.officer import By as By
from dopafed.commands.node.officer import DatasetName as DatasetName
from dopafed.commands.node.officer import Note as Note
from dopafed.commands.node.officer import deciding_in as deciding_in
from dopafed.commands.node.officer import node_in as node_in
