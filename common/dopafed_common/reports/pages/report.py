"""report.html. It is made of the study, the result and public images. A hospital adds only which rounds it answered."""

import base64
import functools
import math
from collections.abc import Mapping

from dopafed_common.errors import UserError
from dopafed_common.privacy.accounting import epsilon_over_rounds, round_up
from dopafed_common.reports import narrative
from dopafed_common.reports.adaptation import OwnModels
from dopafed_common.reports.pages.account import stage_facts, timeline
from dopafed_common.reports.pages.charts import Chart, Line
from dopafed_common.reports.pages.own_models import by_hospital
from dopafed_common.reports.pages.paper import FOR_THE_AUTHOR, paper_files
from dopafed_common.reports.pages.rendering import render
from dopafed_common.reports.pages.scores import Panel, panels
from dopafed_common.reports.participation import participation
from dopafed_common.reports.pictures import AttentionPictures
from dopafed_common.reports.releases import OwnReleases
from dopafed_common.reports.result import Result
from dopafed_common.reports.tables import ABOUT_GAPS
from dopafed_common.study import describe
from dopafed_common.study.guarantee import ONLY_SCORES, Guarantee, accounted, unknown_noise
from dopafed_common.study.terms import Study, Terms

_epsilon_over_rounds = functools.lru_cache(maxsize=8)(epsilon_over_rounds)


def report(
    study: Study,
    result: Result,
    pictures: AttentionPictures | None = None,
    own: OwnReleases | None = None,
    *,
    live: bool = False,
    own_models: OwnModels | None = None,
    status: Mapping[str, str] | None = None,
) -> str:
    """A live report is of a study that is still running, and loads itself again."""
    if result.digest != study.digest:
        raise UserError("study.json and result.json are of different studies.")
    result = result.model_copy(update={"privacy": accounted(study.terms)})
    terms = study.terms
    rows = [participation(result, name, own) for name in terms.hospitals]
    return render(
        "dopafed_common.reports.pages",
        "report.html",
        study=study,
        terms=terms,
        result=result,
        live=live,
        planned=sum(stage.rounds for stage in terms.stages),
        design=list((describe.facts(terms) if live else narrative.facts(terms, result)).items()),
        stages=stage_facts(terms, rows),
        participation=rows,
        probabilities=narrative.words_on_probabilities(terms, result),
        not_scored=narrative.NOT_SCORED,
        about_gaps=ABOUT_GAPS,
        odds=f"{round_up(math.exp(result.privacy.epsilon), 1):,}" if result.privacy.epsilon < 20 else None,
        observers=_observers(terms, result.privacy),
        spending=_spending(terms, result),
        scored={} if live else _scored(result),
        status=status,
        only_scores=ONLY_SCORES,
        notices=narrative.notices(result, live=live),
        cohort=result.survey and result.survey.rows(result.privacy.unit),
        methods=narrative.methods(terms, result),
        downloads={}
        if live
        else {
            name: base64.b64encode(text.encode()).decode() for name, text in files_for_a_paper(study, result).items()
        },
        for_the_author=FOR_THE_AUTHOR,
        attendance=[timeline(terms, row) for row in rows],
        own_models=own_models and by_hospital(own_models),
        pictures=pictures.images if pictures else [],
    )


def files_for_a_paper(study: Study, result: Result) -> dict[str, str]:
    result = result.model_copy(update={"privacy": accounted(study.terms)})
    return paper_files(study.terms, result, _scored(result), _spending(study.terms, result))


def _scored(result: Result) -> dict[str, list[Panel]]:
    unit, student, whom = result.privacy.unit, result.student, narrative.whom_it_scored(result)
    scored = {"The model": panels(result.test, result.evaluation, unit, whom)} if result.has_model else {}
    if student.network:
        scored[f"The student, {student.network}"] = panels(student.test, student.evaluation, unit, whom)
    return scored


def _observers(terms: Terms, stated: Guarantee) -> list[tuple[str, int, float]]:
    """Each one's name, how many hospitals' noise they know, and their ε."""
    count, observers = stated.colluders, stated.observers
    together = f"the server together with {count} hospital{'s' * (count != 1)}", count, observers.colluders_and_server
    return [
        *[together] * bool(count),
        ("the server alone" + ", if all hospitals are real" * bool(count), 0, observers.server),
        ("someone who breaks the masks", len(terms.hospitals) - 1, observers.broken_masks),
    ]


def _spending(terms: Terms, result: Result) -> Chart:
    lines, planned = [], sum(stage.rounds for stage in terms.stages)
    for name, colluders, stated in _observers(terms, result.privacy):
        unknown, copies = unknown_noise(terms, colluders, all_real=True), terms.privacy.hospitals_per_patient
        points = _epsilon_over_rounds(tuple(terms.sides[0]), terms.privacy.delta, unknown, copies)
        # A part of the study never costs more than the whole, whose figure is the finer one.
        earlier = [(rounds, min(bound, stated)) for rounds, bound in points if rounds < planned]
        lines.append(Line(name, [*earlier, (planned, stated)]))
    highest = max(line.points[-1][1] for line in lines)
    reached = result.rounds.done + result.rounds.lost if result.rounds.unused else None
    return Chart("ε over the rounds, by observer", "Round", "ε", planned, 1.05 * max(highest, 0.01), lines, reached)
