"""The Python API. The commands parse their arguments, call these functions and print the results.

A result is a dictionary that also shows itself in Jupyter. A study or an adapted model shows its report, and the others
show what the command would print. Paths may be strings. The keyword `reading` takes the keys for reading data, such as
`label_column`, and `device` is "cpu", "cuda" or "auto". `UserError` and `RunError` are raised where the command would
exit with status 2 and 1, and both derive from `DopafedError`.

Each function imports the slow libraries itself, after its heartbeat has begun.
"""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dopafed import pacs, researcher
from dopafed_common.display import Progress, Shown, showing, silent

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from dopafed_common.data.read_options import ReadOptions
    from dopafed_common.models.classifier import Classifier

AnyPath = str | os.PathLike[str]


# Before a study


def pull_data(
    table: AnyPath,
    url: str,
    out: AnyPath,
    *,
    columns: Mapping[str, str] | None = None,
    series: Mapping[str, str] | None = None,
    access: Mapping[str, Any] | None = None,
    own_ids: bool = False,
    home: AnyPath | None = None,
    progress: Progress | None = None,
) -> Shown:
    """Do what `data pull` does: fetch a table's exams from a PACS. Calling it again fetches only what is new.

    Args:
        table: Labels by accession number, StudyInstanceUID or patient id.
        url: The PACS.
        out: The folder to fill.
        columns: Any of `by`, `key_column`, `patient_column` and `sheet`.
        series: Patterns for any of `modality`, `body_part` and `description`.
        access: The command's options for reaching the PACS, such as `user`, `ca_file`, `move_listen` and `pause`.
        own_ids: Whether the table's patient ids are not those of the PACS.
        home: The home of the node whose excluded patients are left out.
        progress: It is called with a job's name, how much of it is done and how much there is.

    Returns:
        What `data pull --json` prints. The rows that were left out are in its `problems`.
    """
    shown = nullcontext(progress) if progress else showing("Pulling")
    return pacs.pull_data(
        Path(table), url, Path(out), columns or {}, series or {}, access or {}, own_ids, _path(home), shown
    )


def check_data(
    data: AnyPath,
    *,
    study: AnyPath | None = None,
    per: str | None = None,
    channels: Sequence[str] | None = None,
    inputs: Sequence[str] | Mapping[str, Any] | None = None,
    task: str | None = None,
    reading: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Shown:
    """Count a dataset, decode every image and list every problem.

    Args:
        data: Class folders, a label file or its folder, or a MedMNIST .npz file.
        study: A study file, whose classes, unit and images the data is checked against.
        per: What has one label: "image", "exam", "volume", "slide", or "row" for columns without images.
        channels: The sequences that an example has, such as T1 and FLAIR. By default a dataset's own are taken.
        inputs: The columns that the model learns from, as names or like `model.inputs` of a study file.
        task: "classification", "regression", "segmentation" or "survival".
        reading: The keys for reading the data.
        progress: Whether to show progress on standard error.

    Returns:
        What `data check --json` prints. The data's problems are listed under `problems`, and are not raised.
    """
    with _display("Checking the data", progress) as show:
        from dopafed.checking import report, verdict

        declared = {"task": task, "model.channels": None if channels is None else list(channels)}
        declared["model.inputs"] = _inputs(inputs)
        demands = verdict.Demands.of(_path(study), None, None, per, None, declared)
        found = verdict.check_data(Path(data), _read_options(reading), demands, show)
    return Shown(json.loads(report.as_json(found)), words=report.in_words(found))


def plan_study(
    study: AnyPath, *, patients: int | None = None, survey: AnyPath | None = None, home: AnyPath | None = None
) -> Shown:
    """Forecast what a study would cost, and whether it is worth doing.

    Args:
        study: The study file.
        patients: How many patients all the hospitals are expected to have, or images in a study by image.
        survey: A survey's run folder, from which that number is taken instead.
        home: The server's home. A study can be planned before there is a server.

    Returns:
        What `study plan --json` prints.
    """
    return researcher.plan_study(Path(study), patients, _path(survey), _path(home))


def compare(
    data: AnyPath,
    out: AnyPath,
    *,
    epsilons: Sequence[float] = (0.5, 1, 3, 8),
    runs: int = 5,
    tuning: bool = True,
    local_steps: int | None = None,
    backbones: Sequence[str] = (),
    study: AnyPath | None = None,
    hospitals: int | None = None,
    partition: str = "iid",
    settings: Mapping[str, Any] | None = None,
    reading: Mapping[str, Any] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Shown:
    """Compare dopafed with five baselines on one dataset, or rank backbones. The results are not private.

    Args:
        data: The dataset, as for `simulate`.
        out: The folder for the table and the chart.
        epsilons: The budgets to try.
        runs: How often each method is run at each budget.
        tuning: Whether each method's settings are chosen on a part of the training data.
        local_steps: The steps that a hospital takes between two averages. The default is 5, and for parallel DP also 1.
        backbones: Backbones to rank in place of the methods, each as NAME or NAME@LAYERS.
        study: A study file.
        hospitals: How many hospitals share the data. The default is 10.
        partition: How patients are dealt out: "iid", "dirichlet:A" or "column:NAME".
        settings: Dotted keys of a study file, such as "model.name", with the values that override it.
        reading: The keys for reading the data.
        device: Where large networks run.
        progress: Whether to show progress on standard error.

    Returns:
        The content of comparison.json, or with `backbones` that of backbones.json.
    """
    with _display("Comparing", progress) as show:
        from dopafed.simulation.comparison.request import run_comparison
        from dopafed.simulation.shares import share_out

        changes = {**(settings or {}), "evaluation.share": 0.0}
        shared = share_out(Path(data), _path(study), hospitals, partition, changes, reading=_read_options(reading))
        return run_comparison(
            shared, Path(out), epsilons, runs, tuning, local_steps, backbones, partition, device, show
        )


# Simulating a study


def simulate(
    data: AnyPath,
    out: AnyPath,
    *,
    study: AnyPath | None = None,
    hospitals: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    colluders: int | None = None,
    unit: str | None = None,
    model: str | None = None,
    image_size: int | None = None,
    checkpoint: AnyPath | None = None,
    tune: str | None = None,
    start_from: AnyPath | None = None,
    partition: str = "iid",
    distill: bool = False,
    student: str | None = None,
    seed: int | None = None,
    device: str = "cpu",
    balance: str | None = None,
    ordered: Sequence[str] | None = None,
    multi_label: bool | None = None,
    ct_window: tuple[float, float] | None = None,
    per: str | None = None,
    series: Mapping[str, str] | None = None,
    channels: Sequence[str] | None = None,
    inputs: Sequence[str] | Mapping[str, Any] | None = None,
    microns_per_pixel: float | None = None,
    pooling: str | None = None,
    task: str | None = None,
    classes: Sequence[str] | None = None,
    range: Sequence[float] | None = None,
    measured_in: str | None = None,
    spans: Sequence[float] | None = None,
    horizons: Sequence[float] | None = None,
    mask_values: Mapping[str, Any] | None = None,
    survey: Sequence[str] | None = None,
    validate: AnyPath | None = None,
    by: str | None = None,
    reading: Mapping[str, Any] | None = None,
    accept_ids: str | None = None,
    adapt: bool = True,
    progress: bool = True,
) -> Shown:
    """Run a study on this machine, with a real server and real hospital processes that share one dataset.

    A setting that is None comes from the `study` file, or else has its default.

    Args:
        data: Class folders, a label file or its folder, or a MedMNIST .npz file.
        out: The run folder to make.
        study: A study file, which the other keywords override.
        hospitals: How many hospitals share the data. The default is 10.
        epsilon: The privacy budget. The default is 3.
        delta: The δ of the guarantee. The default is 1e-5.
        colluders: How many hospitals may side with the server without raising ε. The default is 1.
        unit: What is protected: "patient", "exam" or "image". The default is the patient, if the data has ids.
        model: "cnn", "squeezenet", or a Hugging Face backbone or its folder. The default is DINOv2 small.
        image_size: The side of the images that the model takes, in pixels.
        checkpoint: The file with the first weights of squeezenet.
        tune: Which part of the backbone is trained too. By default only a head is.
        start_from: The run folder of an earlier study, whose model training begins from.
        partition: How patients are dealt out: "iid", "dirichlet:A" or "column:NAME".
        distill: Whether the budget, or the study file's share of it, goes to teachers' votes that train a student.
        student: The student's network. Naming one implies `distill`.
        seed: It fixes the splits, the shares and the first weights, and never the noise. The default is 0.
        device: Where large networks run.
        balance: How to find more of the rare classes: "weights" or "thresholds".
        ordered: The classes as grades in their order, which adds kappa to the scores.
        multi_label: Whether an example can have several findings. By default the labels decide.
        ct_window: One centre and width for all DICOM CT images.
        per: What has one label: "image", "exam", "volume", "slide", or "row" for columns without images.
        series: The `modality`, `body_part` or `description` of the DICOM series to use, like `model.series`.
        channels: The sequences that an example has, such as T1 and FLAIR. By default a dataset's own are taken.
        inputs: The columns that the model learns from, as names or like `model.inputs` of a study file.
        microns_per_pixel: The resolution of a slide's tiles.
        pooling: How an example's instances are joined: "mean" or "softmax".
        task: "classification", "regression", "segmentation" or "survival".
        classes: The classes, the findings or the structures. By default they are read from the data.
        range: For regression, the lowest and the highest value. By default they are read from the data.
        measured_in: For regression and survival, the unit.
        spans: For survival, the ends of the spans of time. By default they are read from the data.
        horizons: For survival, the times at which the model is scored.
        mask_values: For segmentation, each structure's values or colours in the masks.
        survey: Columns by which to count patients, as well as by label. Nothing is trained then.
        validate: The run folder of a model to score at the hospitals. Nothing is trained then.
        by: A column whose groups are each scored too.
        reading: The keys for reading the data.
        accept_ids: Why each id is one person, which overrules the identity check.
        adapt: Whether to score each hospital alone, with the shared model and with an adapted one. That is not private.
        progress: Whether to show progress on standard error.

    Returns:
        The content of result.json.
    """
    started = time.monotonic()
    if ordered is not None:
        classes = ordered
    if isinstance(survey, str):
        survey = [survey]
    with _display("Simulating", progress) as show:
        from dopafed.simulation.run import run_simulation
        from dopafed.simulation.setup import checked_reason
        from dopafed.simulation.shares import share_out
        from dopafed_common.data.decoding.pixels import ct_window_of

        changes = {
            "privacy.epsilon": epsilon,
            "privacy.delta": delta,
            "privacy.colluders": colluders,
            "privacy.unit": unit,
            "model.name": model,
            "model.image_size": image_size,
            "model.checkpoint": _absolute(checkpoint),
            "model.tune": tune,
            "model.ct_window": ct_window_of(ct_window),
            "model.per": per,
            "model.series": None if series is None else dict(series),
            "model.channels": None if channels is None else list(channels),
            "model.inputs": _inputs(inputs),
            "model.microns_per_pixel": microns_per_pixel,
            "model.pooling": pooling,
            "multi_label": multi_label,
            "task": task,
            "evaluation.validate": _absolute(validate),
            "evaluation.by": by,
            "range": None if range is None else list(range),
            "measured_in": measured_in,
            "spans": None if spans is None else list(spans),
            "horizons": None if horizons is None else list(horizons),
            "mask_values": None if mask_values is None else dict(mask_values),
            "classes": None if classes is None else list(classes),
            "ordered": None if ordered is None else True,
            "training.balance": balance,
            "training.seed": seed,
            "training.start_from": _absolute(start_from),
            "distillation.student": student,
        }
        options, reason = _read_options(reading), checked_reason(accept_ids)
        shared = share_out(
            Path(data),
            _path(study),
            hospitals,
            partition,
            changes,
            distill,
            options,
            refuse_warnings=reason is None,
            surveyed=survey,
        )
        return run_simulation(shared, Path(out), device, reason, adapt, show, started)


def survey(data: AnyPath, out: AnyPath, columns: Sequence[str] = (), **settings: Any) -> Shown:
    """Simulate a study that only counts patients.

    Args:
        data: The dataset, as for `simulate`.
        out: The run folder to make.
        columns: The columns to count by, as well as by label.
        **settings: Further keywords of `simulate`.

    Returns:
        The content of result.json, whose key `survey` has the noisy counts.
    """
    return simulate(data, out, survey=columns, **settings)


def validate(run_dir: AnyPath, data: AnyPath, out: AnyPath, **settings: Any) -> Shown:
    """Simulate a study that only scores a finished model at the hospitals.

    Args:
        run_dir: The run folder of the model.
        data: The dataset, as for `simulate`.
        out: The run folder to make.
        **settings: Further keywords of `simulate`.

    Returns:
        The content of result.json, whose key `evaluation` has the noisy scores.
    """
    return simulate(data, out, validate=run_dir, **settings)


# Running a server


def run_study(
    study: AnyPath,
    out: AnyPath | None = None,
    *,
    home: AnyPath | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Shown:
    """Do what `server run` does, until the study is finished. Calling it again resumes the study.

    Make the server and invite the hospitals with the commands first.

    Args:
        study: The study file, which decides whether the study trains, surveys or validates.
        out: The run folder. By default it is in the server's home.
        home: The server's home.
        device: Where large networks run.
        progress: It is called with a job's name, how much of it is done and how much there is. By default that is shown
            on standard error.

    Returns:
        The content of result.json.
    """
    with nullcontext(progress) if progress else showing("Running the study") as show:
        return researcher.run_study(Path(study), _path(out), _path(home), device, show)


def submit_study(
    study: AnyPath, out: AnyPath | None = None, *, without: Sequence[str] = (), home: AnyPath | None = None
) -> Shown:
    """Do what `server submit` does. A `server run` without a study file proposes the study, and runs it once approved.

    Args:
        study: The study file.
        out: The run folder. By default it is in the server's home.
        without: Hospitals of the study file to leave out.
        home: The server's home.

    Returns:
        The study, as `list_studies` has it.
    """
    return researcher.submit_study(Path(study), _path(out), _path(home), without)


def list_studies(home: AnyPath | None = None) -> Shown:
    """List the server's studies, oldest first.

    Args:
        home: The server's home.

    Returns:
        What `server studies --json` prints.
    """
    return researcher.list_studies(_path(home))


def finish_study(
    study: AnyPath | None = None, *, home: AnyPath | None = None, progress: Progress | None = None
) -> Shown:
    """End a study after its current round, and keep the model so far.

    Args:
        study: The study's name, the start of its digest, or its run folder. By default it is the only one that is open.
        home: The server's home.
        progress: As for `run_study`.

    Returns:
        The content of result.json.
    """
    with nullcontext(progress) if progress else showing("Finishing the study") as show:
        return researcher.finish_study(None if study is None else str(study), _path(home), show)


def withdraw_study(study: AnyPath, *, home: AnyPath | None = None) -> Shown:
    """End a study without a model. A hospital that has answered no round gets its budget back.

    Args:
        study: The study's name, the start of its digest, or its run folder.
        home: The server's home.

    Returns:
        The study, as `list_studies` has it.
    """
    return researcher.withdraw_study(str(study), _path(home))


def server_status(home: AnyPath | None = None) -> Shown:
    """Say who is enrolled and connected, and who is awaited. Another thread or notebook can follow a study with it.

    Args:
        home: The server's home.

    Returns:
        What `server status --json` prints.
    """
    from dopafed_server.status import status_of, status_words

    server = researcher.server_in(_path(home))
    return Shown(status_of(server), words=status_words(server))


# Using a finished run


def evaluate(
    run_dir: AnyPath,
    data: AnyPath | None = None,
    *,
    student: bool = False,
    split: str | None = None,
    by: str | None = None,
    specificity: float | None = None,
    sensitivity: float | None = None,
    prevalence: float | None = None,
    reading: Mapping[str, Any] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> dict[str, Any]:
    """Score a model on labelled images on this machine. The scores are exact, so ε does not cover them.

    Args:
        run_dir: A finished run's folder.
        data: The labelled images. For a run in a node's home, the default is the patients held out there.
        student: Whether to score the distilled student and not the model.
        split: "train", "val", "test" or "all". The default is "test" if the data has splits, and else "all".
        by: A column whose groups are each scored too.
        specificity: The specificity at which the sensitivity is read. The default is 0.9.
        sensitivity: The sensitivity at which the specificity is read. The default is 0.9.
        prevalence: The prevalence for the predictive values. The default is the data's own.
        reading: The keys for reading the data.
        device: Where large networks run.
        progress: Whether to show progress on standard error.

    Returns:
        What `evaluate --json` prints.
    """
    with _display("Scoring", progress) as show:
        from dopafed_client.adaptation.evaluation import evaluate_run

        levels = {"specificity": specificity, "sensitivity": sensitivity, "prevalence": prevalence}
        return evaluate_run(
            Path(run_dir), _path(data), _read_options(reading), student, split, by, levels, device, show
        )


def calibrate(
    run_dir: AnyPath,
    out: AnyPath,
    *,
    of: str | None = None,
    specificity: float | None = None,
    sensitivity: float | None = None,
    threshold: float | None = None,
    probabilities: bool = False,
) -> dict[str, Any]:
    """Save a model with a chosen threshold or with recalibrated probabilities. It uses released counts, and costs no ε.

    Args:
        run_dir: A finished run's folder.
        out: The run folder to make.
        of: The class that the threshold is for, like the flag `--class`. With findings, the default is each of them.
        specificity: The specificity to set the threshold for.
        sensitivity: The sensitivity to set the threshold for instead.
        threshold: The probability to set the threshold at instead.
        probabilities: Whether to recalibrate the probabilities, which is done first.

    Returns:
        The model's `thresholds`, its `calibration`, and the `decision` in words.
    """
    from dopafed_common.inference import calibration

    levels = {"specificity": specificity, "sensitivity": sensitivity, "threshold": threshold}
    return calibration.calibrate(run_dir, out, of=of, probabilities=probabilities, **levels)


def adapt(
    run_dir: AnyPath,
    data: AnyPath | None = None,
    *,
    out: AnyPath,
    student: bool = False,
    alone: bool = False,
    reading: Mapping[str, Any] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> dict[str, Any]:
    """Make a hospital's own model from the shared one. It costs no ε, is not private, and is not sent.

    Args:
        run_dir: A finished run's folder.
        data: The hospital's labelled images. For a run in a node's home, the default is those of the study.
        out: The run folder to make.
        student: Whether to adapt the distilled student and not the model.
        alone: Whether to save the model that owes nothing to the study, and not the adapted one.
        reading: The keys for reading the data.
        device: Where large networks run.
        progress: Whether to show progress on standard error.

    Returns:
        The content of adaptation.json.
    """
    with _display("Adapting", progress) as show:
        from dopafed_client.adaptation.run import adapt_run

        return adapt_run(Path(run_dir), _path(data), Path(out), _read_options(reading), student, alone, device, show)


def export(run_dir: AnyPath, out: AnyPath | None = None, *, student: bool = False) -> Path:
    """Write a model as ONNX, with a description of its preprocessing beside it.

    Args:
        run_dir: A finished run's folder.
        out: The file to write. The default is model.onnx or student.onnx in the run folder.
        student: Whether to export the distilled student and not the model.

    Returns:
        The path of the ONNX file.
    """
    from dopafed_common.inference.export import export_run

    return export_run(Path(run_dir), _path(out), student)[0]


def write_paper(run_dir: AnyPath, out: AnyPath) -> list[Path]:
    """Write a run's methods paragraph, model card, tables and charts, for a paper.

    Args:
        run_dir: A finished run's folder.
        out: The folder to write them in.

    Returns:
        The paths of the files.
    """
    from dopafed_common.reports.folder import write_for_a_paper

    return [Path(out, name) for name in write_for_a_paper(Path(run_dir), Path(out))]


def load_model(run_dir: AnyPath, *, student: bool = False, device: str = "cpu") -> "Classifier":
    """Open the model of a finished run.

    Args:
        run_dir: A finished run's folder.
        student: Whether to open the distilled student. A run that has nothing else gives its student anyway.
        device: Where large networks run.

    Returns:
        An object with `classes` and three methods. `predict(paths)` returns an array of probabilities, examples ×
        classes, or the numbers or masks. For a model of exams, an example may be a folder or a list of files.
        `warnings(paths)` says for each example why it is outside the model's domain, or gives an empty string.
        `predict` logs such a warning and still returns the row. `pictures(example)` returns what an export takes of it.
        A model with input columns takes the path of a table, or `columns=` with a dictionary for each example.
    """
    from dopafed_common.inference import prediction

    return prediction.load_model(run_dir, student=student, device=device)


def load_image(path: AnyPath, *, ct_window: tuple[float, float] | None = None) -> "NDArray[np.float32]":
    """Decode an image as training does.

    Args:
        path: The image's file.
        ct_window: The centre and the width of the window for a DICOM CT image.

    Returns:
        An H×W×3 array of float32 in [0, 1].
    """
    from dopafed_common.data import images

    return images.load_image(path, ct_window=ct_window)


def _display(doing: str, is_shown: bool) -> AbstractContextManager[Progress]:
    return showing(doing) if is_shown else nullcontext(silent)


def _read_options(keys: Mapping[str, Any] | None) -> "ReadOptions":
    from dopafed_common.data.read_options import ReadOptions

    return ReadOptions.checked(dict(keys or {}), "The reading of the data")


def _inputs(inputs: Sequence[str] | Mapping[str, Any] | None) -> Any:
    if inputs is None or isinstance(inputs, Mapping):
        return inputs and dict(inputs)
    return [inputs] if isinstance(inputs, str) else list(inputs)


def _path(path: AnyPath | None) -> Path | None:
    return Path(path) if path else None


def _absolute(path: AnyPath | None) -> str | None:
    return str(Path(path).absolute()) if path else None
