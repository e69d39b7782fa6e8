# SHIM
from dopafed.commands.node.officer import IdFile as IdFile
from dopafed.commands.node.officer import Ids as Ids
from dopafed.commands.node.officer import Numbering as Numbering
from dopafed.commands.node.officer import Sheet as Sheet
from dopafed.commands.node.officer import exclude as exclude
from dopafed.commands.node.officer import lookup as lookup
