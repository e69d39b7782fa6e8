"""`dopafed node`: hospital IT's commands are in `operating` and `datasets`, and the officer's in the others."""

from dopafed.commands.node import cards, datasets, ledger, operating, patients, studies
from dopafed.commands.options import command_group

app = command_group("A hospital's side: join a server, approve studies and take part.")

for _command in (
    *(operating.join, operating.init, datasets.add, datasets.update, datasets.move, operating.run),
    *(cards.card, cards.trust, cards.distrust),
    *(studies.review, studies.approve, studies.decline, studies.withdraw, studies.policy),
    *(patients.exclude, patients.lookup, ledger.ledger, ledger.verify, operating.console),
    *(operating.status, operating.check, operating.backup, operating.backbone),
):
    app.command()(_command)
