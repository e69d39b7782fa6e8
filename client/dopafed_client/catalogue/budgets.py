"""Who has spent what.

A person may be a member of several datasets' indexes. Two members are one person if they have the same id, unless their
datasets are numbered apart, or if they have had the same image. A person's history is the datasets that they have been
in and the studies that were charged to any of their members. It follows from their own ids and images and from the
ledger, so whether they can pay for a study depends on nobody with whom they have neither in common.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from dopafed_client.boundary.caps import Price
from dopafed_client.boundary.entries import Budgets, PatientGroup
from dopafed_client.boundary.standing import Standing
from dopafed_client.catalogue.patients import PatientIndex, read_index, read_participants
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.register import Register

_Member = tuple[str, str]
"""A dataset's name, and a key of its index."""


class _History(NamedTuple):
    datasets: frozenset[str] = frozenset()
    caps: frozenset[str] = frozenset()
    studies: frozenset[int] = frozenset()

    def group(self, patients: int = 0) -> PatientGroup:
        return PatientGroup(
            datasets=sorted(self.datasets), caps=sorted(self.caps), studies=sorted(self.studies), patients=patients
        )


@functools.lru_cache(maxsize=4096)
def _joined(first: _History, second: _History) -> _History:
    return _History(first.datasets | second.datasets, first.caps | second.caps, first.studies | second.studies)


class Histories:
    """Every patient's history at this hospital."""

    def __init__(self, home: NodeFolder, ledger: Standing, indexes: Mapping[str, PatientIndex] | None = None) -> None:
        """Work the histories out from the home's files. `indexes` take the place of those that the ledger names."""
        self._caps = ledger.caps()
        given = indexes or {}
        self._indexes = {name: given.get(name) or read_index(home, ledger, name) for name in ledger.datasets()}
        self._person = _persons(self._indexes, self._caps.other_numberings)
        self._histories: dict[_Member, _History] = {}
        for name, index in self._indexes.items():
            self._add(_History(datasets=frozenset([name])), name, index.members)
            capped = (key for key, member in index.members.items() if member.is_capped)
            self._add(_History(caps=frozenset([name])), name, capped)
        for number, approval in self._caps.charged().items():
            members = self._indexes[approval.dataset].members
            if approval.version and not ledger.accounts()[approval.digest].is_lost:
                self.charge(number, approval.dataset, read_participants(home, ledger, approval.digest))
            else:  # It counts for all who may have been in it. If it is older than the catalogue, that is version 1.
                last = max(1, approval.version)
                self.charge(number, approval.dataset, (key for key in members if members[key].first_version <= last))
        for name, index in self._indexes.items():
            # A patient has been in the studies of their images, even if those then had another id or none.
            for key, member in index.members.items():
                if member.units:
                    studies = frozenset().union(*(self._history(name, unit).studies for unit in member.units))
                    self._add(_History(studies=studies), name, [key])

    def charge(self, approval: int, dataset: str, keys: Iterable[str]) -> None:
        """Add the approval of this serial number to the histories of some members of a dataset."""
        self._add(_History(studies=frozenset([approval])), dataset, keys)

    def groups(self) -> list[PatientGroup]:
        """Return each history that somebody has."""
        return [history.group() for history in set(self._histories.values())]

    def who_can_pay(self, dataset: str, study: Price) -> Callable[[str], bool]:
        """Return the test of whether a member of the dataset can pay for the study under each of their caps."""

        @functools.cache
        def has_room(history: _History) -> bool:
            return self._caps.room_for(history.group(), study) > 0

        return lambda key: has_room(self._history(dataset, key))

    def counted(self, register: Register, versions: Mapping[str, int] | None = None) -> Budgets:
        """Count the patients of each current catalogue by their history. `versions` are about to be recorded."""
        latest = {name: version.number for name, version in self._caps.versions.items()} | dict(versions or {})
        barred, budgets = register.image_hashes, {}
        for name, version in latest.items():
            excluded = register.pseudonyms(name, self._caps)
            counts = Counter(
                self._history(name, key)
                for key, member in self._indexes[name].members.items()
                if member.is_capped
                and member.last_version == version
                and key not in excluded
                and not (member.images and barred.issuperset(member.images))
            )
            budgets[name] = sorted(
                (history.group(count) for history, count in counts.items()),
                key=lambda group: (group.studies, group.datasets, group.caps),
            )
        return budgets

    def _history(self, dataset: str, key: str) -> _History:
        return self._histories[self._person.get((dataset, key), (dataset, key))]

    def _add(self, more: _History, dataset: str, keys: Iterable[str]) -> None:
        nothing = _History()
        for key in keys:
            person = self._person.get((dataset, key), (dataset, key))
            self._histories[person] = _joined(self._histories.get(person, nothing), more)


def ids_of_one_person(
    indexes: Mapping[str, PatientIndex], apart: Mapping[str, Set[str]], versions: Mapping[str, int]
) -> Iterator[tuple[str, list[str]]]:
    """Find the members of one of these versions who are the same person. A study would read them as several."""
    persons = _persons(indexes, apart)
    members: dict[tuple[str, _Member], list[str]] = defaultdict(list)
    for name, key in {*persons, *persons.values()}:
        member = indexes[name].members.get(key)
        if member and member.last_version == versions.get(name):
            members[name, persons.get((name, key), (name, key))].append(key)
    return ((name, sorted(keys)) for (name, _), keys in members.items() if len(keys) > 1)


def _persons(indexes: Mapping[str, PatientIndex], apart: Mapping[str, Set[str]]) -> dict[_Member, _Member]:
    """Return, for each member who is the same person as another, the one member that stands for them all."""
    parent: dict[_Member, _Member] = {}  # A union-find forest.

    def root(member: _Member) -> _Member:
        while member in parent:
            grandparent = parent.get(parent[member], parent[member])
            parent[member], member = grandparent, grandparent
        return member

    def join(first: _Member, second: _Member) -> None:
        if root(first) != root(second):
            parent[root(second)] = root(first)

    for name, index in indexes.items():
        for other in indexes.keys() - {name, *apart.get(name, ())}:
            for key in index.members.keys() & indexes[other].members.keys():
                join((other, key), (name, key))
        for key, other, other_key in index.links:
            join((other, other_key), (name, key))
    return {member: root(member) for member in list(parent)}
