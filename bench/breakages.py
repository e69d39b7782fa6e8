"""Break the privacy code in one way after another, and show that the tests catch each.

    python bench/breakages.py [WORD]

Each breakage is made in a copy of the project. With WORD, only those whose name contains it are made. The status is 1
if any goes unnoticed, or if its tests fail without it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("common", "client", "server", "cli")
CLIENT, COMMON = "client/dopafed_client", "common/dopafed_common"


class Breakage(NamedTuple):
    name: str
    file: str
    sound: str
    broken: str
    tests: str
    """A test file, and after a space, pytest's expression for the tests in it that should notice."""


BREAKAGES = (
    Breakage(
        "a study of an earlier release can be run",
        f"{COMMON}/study/terms.py",
        "if self.archived:",
        "if False:",
        "test_released_formats.py half_run",
    ),
    Breakage(
        "telling the node of a restore hides what a mark has shown",
        f"{CLIENT}/consent/recovery.py",
        "if standing.datasets() and not standing.caps().blocked:",
        "if True:",
        "test_forgetting.py stale_export_do",
    ),
    Breakage(
        "a mark beyond the export is ignored",
        f"{CLIENT}/boundary/ledger.py",
        "self._is_fresh_backup or is_beyond_an_export",
        "self._is_fresh_backup",
        "test_forgetting.py beyond_the_export",
    ),
    Breakage(
        "time: a window ends as soon as its work does",
        f"{CLIENT}/boundary/pacing.py",
        "wait_until(start + needed, progress, fill)",
        "wait_until(start, progress, fill)",
        "test_pacing.py one_length",
    ),
    Breakage(
        "time: a round is answered outside its window",
        f"{CLIENT}/node/worker.py",
        "self._ledger, opened.exclusions, window)",
        "self._ledger, opened.exclusions, suppress)",  # Without arguments, that context does nothing.
        "test_pacing.py same_windows",
    ),
    Breakage(
        "time: getting ready is paced by the files that the study selects",
        f"{CLIENT}/boundary/preparation.py",
        "with pacer.window(seconds, progress):",
        "with pacer.window(seconds * len(files.files), progress):",
        "test_pacing.py same_windows",
    ),
    Breakage(
        "time: the node embeds after the confirmation",
        f"{CLIENT}/catalogue/trial.py",
        "failed = embed(readable, progress)",
        "failed = {}",
        "test_pacing.py before_the_confirmation",
    ),
    Breakage(
        "time: a lost cache is paced like a full one",
        f"{CLIENT}/boundary/preparation.py",
        "embedding=not is_cached",
        "embedding=False",
        "test_pacing.py empty_cache",
    ),
    Breakage(
        "time: offers are answered at once while a study is prepared",
        f"{CLIENT}/node/participant.py",
        "self._preparing.add(study.digest)",
        "pass",
        "test_pacing.py every_reply",
    ),
    Breakage(
        "time: the capacity is the dataset's exact size",
        f"{CLIENT}/catalogue/stored.py",
        "            return bound",
        "            return int(size)",
        "test_pacing.py seldom",
    ),
    Breakage(
        "approval records the study's ε and not the charge",
        f"{CLIENT}/consent/approval.py",
        "epsilon=float(cost.epsilon),",
        "epsilon=terms.privacy.epsilon,",
        "test_approval.py records_the_charge",
    ),
    Breakage(
        "positions serve as patients' identities",
        f"{CLIENT}/boundary/cohort.py",
        """[str(file.patient) if unit == "patient" else file.pixels or file.sha256 for file in firsts]""",
        "[str(place) for place in range(len(firsts))]",
        "test_neighbours.py teachers and pixels",
    ),
    Breakage(
        "the patient key is all zeros",
        f"{CLIENT}/home/folder.py",
        "return read_patient_key(self.folder / PATIENT_KEY, self._has_used_patient_key)",
        "return bytes(32)",
        "test_neighbours.py own_split",
    ),
    Breakage(
        "an empty patient key is accepted",
        f"{CLIENT}/home/key_files.py",
        "if not looks_random(secret):",
        "if False:",
        "test_damaged_homes.py patient_key",
    ),
    Breakage(
        "noise is scaled to the grid and not the sensitivity",
        f"{COMMON}/privacy/integers.py",
        "Fraction(stage.noise_multiplier) * sensitivity(stage)",
        "Fraction(stage.noise_multiplier) * GRID",
        "test_neighbours.py squeezenet",
    ),
    Breakage(
        "noise is shared with invented hospitals",
        f"{CLIENT}/boundary/release.py",
        "share_variance(stage, trusted,",
        "share_variance(stage, len(request.roster),",
        "test_cards.py invented",
    ),
    Breakage(
        "a trusted hospital counts although it is not in the round",
        f"{CLIENT}/boundary/release.py",
        "{identities[key.hospital] for key in roster}",
        "set(identities.values())",
        "test_cards.py invented",
    ),
    Breakage(
        "a restore brings back trust that was ended",
        f"{CLIENT}/boundary/standing.py",
        "self._trusted = {}  # The copy",
        "pass  # The copy",
        "test_cards.py restore",
    ),
    Breakage(
        "a cap's charge takes every listed hospital for real",
        f"{COMMON}/study/guarantee.py",
        "terms.round_sizes if all_real else range(1, len(terms.hospitals) + 1)",
        "terms.round_sizes",
        "test_cards.py charge",
    ),
    Breakage(
        "a copy of the home that is put back goes unnoticed",
        f"{CLIENT}/home/folder.py",
        "self.decider, self.mark_file)",
        "self.decider)",
        "test_forgetting.py put_back",
    ),
    Breakage(
        "the server's mark is ignored",
        f"{CLIENT}/node/connection.py",
        "ledger.heed(mark)",
        "pass",
        "test_several_servers.py snapshot",
    ),
    Breakage(
        "a restored node approves before its exclusions are confirmed",
        f"{CLIENT}/boundary/standing.py",
        "self._has_unconfirmed_exclusions = True",
        "pass",
        "test_forgetting.py filed_export",
    ),
    Breakage(
        "studies that an export gave back count for nobody",
        f"{CLIENT}/boundary/caps.py",
        "spending += map(_price_of_recovered, self._recovered[name].values())",
        "pass",
        "test_forgetting.py filed_export",
    ),
    Breakage(
        "a node goes on after an exclusion has failed",
        f"{CLIENT}/consent/exclusion.py",
        "locking.enter_context(raised_flag(own))",
        "pass",
        "test_forgetting.py failed",
    ),
    Breakage(
        "a device without memory counts as the patients' problem",
        f"{CLIENT}/boundary/blanks.py",
        "if self._has_passed and not self._is_paced:",
        "if True:",
        "test_machine_faults.py device",
    ),
    Breakage(
        "noise ignores the colluders",
        f"{CLIENT}/boundary/release.py",
        "share_variance(stage, trusted, study.terms.privacy.colluders)",
        "share_variance(stage, trusted, 0)",
        "test_release_noise.py planned_variance",
    ),
    Breakage(
        "every patient is sampled",
        f"{CLIENT}/boundary/release.py",
        "poisson_sample(source.size, stage.sampling_rate, stream)",
        "poisson_sample(source.size, 1.0, stream)",
        "test_sums.py sampling_rate",
    ),
    Breakage(
        "the ledger does not sync",
        f"{CLIENT}/boundary/chain.py",
        "PRAGMA synchronous = EXTRA",
        "PRAGMA synchronous = OFF",
        "test_ledger.py syncs",
    ),
    Breakage(
        "the last round can be asked again",
        f"{CLIENT}/boundary/standing.py",
        "if account.place(stage, number) <= account.last:",
        "if account.place(stage, number) < account.last:",
        "test_masks.py later_round",
    ),
    Breakage(
        "a round that fails is not spent",
        f"{CLIENT}/boundary/release.py",
        "ledger.begin_round(study.digest, stage.name, request.number)",
        "pass",
        "test_failures.py spent",
    ),
    Breakage(
        "one patient's failure fails the round",
        f"{CLIENT}/boundary/release.py",
        "vectors_of(source, chosen)",
        "source.vectors(chosen)",
        "test_failures.py gives_zeros",
    ),
    Breakage(
        "the last check for withdrawal is gone",
        f"{CLIENT}/node/worker.py",
        "return self._ready(request.digest).last_reply[1]",
        "return opened.last_reply[1]",
        "test_node.py withdrawal",
    ),
    Breakage(
        "masks are not bound to the query",
        f"{CLIENT}/boundary/release.py",
        " + hashlib.sha256(query).digest()",
        "",
        "test_masks.py told_different_things",
    ),
    Breakage(
        "a roster's keys need no signature",
        f"{CLIENT}/boundary/release.py",
        "or not all(key.is_genuine(self.study) for key in roster)",
        "",
        "test_masks.py bad_roster",
    ),
    Breakage(
        "only one factor of a product is clipped",
        f"{COMMON}/privacy/integers.py",
        "for rows in factors], axis=0)",
        "for rows in factors[-1:]], axis=0)",
        "test_sums.py products",
    ),
    Breakage(
        "a teacher's negative votes are kept",
        f"{COMMON}/privacy/integers.py",
        "np.maximum(block, 0, dtype=np.float64) if are_teachers else ",
        "",
        "test_votes.py negative_votes",
    ),
    Breakage(
        "each image counts as a patient",
        f"{COMMON}/privacy/assignment.py",
        'patient if unit == "patient" else place',
        "place",
        "test_neighbours.py own_split or squeezenet",
    ),
    Breakage(
        "a head's weights are not rounded",
        f"{COMMON}/privacy/exact.py",
        "return _on_grid(wide, 2.0 ** (exponent - _WEIGHT_BITS))",
        "return wide",
        "test_exact.py true_sum",
    ),
    Breakage(
        "an image's slot comes from its position",
        f"{CLIENT}/boundary/batches.py",
        "first = int.from_bytes(hashlib.sha256(identity.encode()).digest()) % self._batch_size",
        "first = group[0]",
        "test_sums.py other_patients_vector or kernels",
    ),
    Breakage(
        "two patients share an entry of the cache",
        f"{CLIENT}/boundary/cohort.py",
        "private=True,",
        "private=False,",
        "test_failures.py entries_of_their_own",
    ),
    Breakage(
        "the same patients get a fresh cap",
        f"{CLIENT}/catalogue/budgets.py",
        "join((other, key), (name, key))",
        "pass",
        "test_budgets.py two_datasets",
    ),
    Breakage(
        "an image starts afresh under a new id",
        f"{CLIENT}/catalogue/budgets.py",
        "join((other, other_key), (name, key))",
        "pass",
        "test_budgets.py new_pseudonyms",
    ),
    Breakage(
        "a study reads patients who cannot pay",
        f"{CLIENT}/consent/approval.py",
        "select(images, unpaid | of_excluded,",
        "select(images, of_excluded,",
        "test_budgets.py start_fresh",
    ),
    Breakage(
        "an earlier release's studies are not inherited",
        f"{CLIENT}/catalogue/budgets.py",
        "last = max(1, approval.version)",
        "last = approval.version",
        "test_upgrade.py inherits",
    ),
    Breakage(
        "a patient can train and be held out at one hospital",
        f"{CLIENT}/boundary/file_list.py",
        "if all(self.files",
        "if any(self.files",
        "test_evaluation.py only_one_side",
    ),
    Breakage(
        "the held-out patients' side is not accounted",
        f"{COMMON}/privacy/accounting.py",
        "range(copies + 1 if held_out else 1)",
        "range(1)",
        "test_accounting.py dearer_side",
    ),
    Breakage(
        "the filter takes a sampled study at its own ε",
        f"{CLIENT}/consent/charges.py",
        "if measure.covered and ",
        "if False and ",
        "test_cap_rules.py its_cover",
    ),
    Breakage(
        "an excluded patient stays in a prepared study",
        f"{CLIENT}/boundary/vector_sources.py",
        "if gone.isdisjoint(groups[one])",
        "if groups[one]",
        "test_neighbours.py an_excluded_patient",
    ),
    Breakage(
        "a teacher keeps what it learned from an excluded patient",
        f"{CLIENT}/boundary/vector_sources.py",
        "if not gone.isdisjoint(own):",
        "if False:",
        "test_neighbours.py an_excluded_patient",
    ),
    Breakage(
        "a cap can change its rule after a study",
        f"{CLIENT}/boundary/standing.py",
        "self._caps.check_rule(entry)",
        "pass",
        "test_cap_rules.py cannot_change",
    ),
    Breakage(
        "a hospital's own model can be sent",
        f"{COMMON}/models/description.py",
        "if not description.model.is_private:",
        "if False:",
        "test_adapt.py nothing_sends",
    ),
    Breakage(
        "a backbone's settings are not checked",
        f"{COMMON}/inputs/backbones/settings.py",
        """require_allowed(given, allowed, f"The config.json of {name}")\n    return {""",
        "return {",
        "test_architectures.py refused",
    ),
)


def status_of(project: Path, tests: Iterable[str]) -> int:
    """Return pytest's status: 0 if the tests pass, 1 if one fails, and more if they could not run."""
    files, expressions = zip(*(test.split(" ", 1) for test in tests), strict=True)
    paths = sorted(str(path) for file in set(files) for path in (project / "tests").rglob(file))
    chosen = " or ".join(f"({file} and ({expression}))" for file, expression in zip(files, expressions, strict=True))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(project / package) for package in PACKAGES),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    command = [sys.executable, "-m", "pytest", "--exitfirst", "--numprocesses=0", "-k", chosen, *paths]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("word", nargs="?", default="")
    word = parser.parse_args().word
    chosen, missed = [breakage for breakage in BREAKAGES if word in breakage.name], 0
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        shutil.copy(ROOT / "pyproject.toml", project)
        for part in (*PACKAGES, "tests", "bench"):
            shutil.copytree(ROOT / part, project / part)
        if not chosen or status_of(project, [breakage.tests for breakage in chosen]):
            sys.exit("There are no such breakages, or their tests fail without them.")
        for breakage in chosen:
            path = project / breakage.file
            sound = path.read_text()
            path.write_text(sound.replace(breakage.sound, breakage.broken))
            is_caught = status_of(project, [breakage.tests]) == 1
            path.write_text(sound)
            missed += not is_caught
            print(f"{'caught' if is_caught else 'MISSED'}  {breakage.name}", flush=True)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
