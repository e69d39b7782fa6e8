"""`dopafed node`: hospital IT's commands are in `operating`, and the data-protection officer's in `officer`."""

from dopafed.commands.node import officer, operating
from dopafed.commands.options import command_group

app = command_group("A hospital's side: join a server, approve studies and take part.")

for _command in (
    *(operating.join, operating.init, operating.add, operating.update, operating.move, operating.run),
    *(officer.card, officer.trust, officer.distrust),
    *(officer.review, officer.approve, officer.decline, officer.withdraw, officer.policy),
    *(officer.exclude, officer.lookup, officer.ledger, officer.verify, operating.console),
    *(operating.status, operating.check, operating.backup, operating.backbone, operating.cluster),
):
    app.command()(_command)
