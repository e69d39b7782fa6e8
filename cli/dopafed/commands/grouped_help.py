"""The help of `simulate`, whose flags are too many for one list."""

import click
from typer.core import TyperCommand

_SECTIONS = {
    "Privacy": "--epsilon --delta --colluders --unit",
    "Hospitals": "--hospitals --partition --adapt",
    "The model": "--model --image-size --tune --checkpoint --start-from",
    "Classes and findings": "--balance --ordered --multi-label",
    "Numbers and masks": "--task --range --measured-in --structures",
    "Exams, volumes and DICOM": "--per --modality --body-part --series --series-alias --ct-window",
    "Distillation": "--distill --student",
    "Surveys and validation": "--survey --validate --by --columns --column-alias",
    "Reading the labels": (
        "--file-column --label-column --finding-columns --exam-column --split-column --sheet --decimal --alias"
    ),
    "Finding the patients": "--patient-column --patient-pattern --patient-field",
}
_SECTION_OF = {flag: section for section, flags in _SECTIONS.items() for flag in flags.split()}
_FIRST = "The run"
"""It has the arguments, and every flag that no other section names."""


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {section: [] for section in (_FIRST, *_SECTIONS)}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row:
                rows[_SECTION_OF.get(parameter.opts[0], _FIRST)].append(row)
        for section, own in rows.items():
            with formatter.section(section):
                formatter.write_dl(own)
