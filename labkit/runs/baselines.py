"""A baseline file: the metrics that later runs are held to. docs/regression.md defines its format."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import LabkitError
from ..files import make_folder, parsing, read_json, require_format, write_json
from .plan import Job
from .results import Comparison, Finding, Results, Run, Status, Verdict, as_sweeps, compare_ledgers, list_changes
from .run_log import Ledger, json_safe

FORMAT = 1
_KIND = "labkit baseline"


@dataclass(frozen=True)
class _Entry:
    notebook: str
    parameters: dict[str, Any]
    swept: tuple[str, ...]
    ledger: Ledger

    @classmethod
    def of(cls, run: Run) -> "_Entry":
        return cls(run.notebook, run.parameters, run.swept, run.ledger)

    def to_json(self) -> dict[str, Any]:
        # Without the empty fields, a change to the file is easy to review.
        metrics = {
            name: {key: item for key, item in asdict(metric).items() if item is not None}
            for name, metric in self.ledger.metrics.items()
        }
        identity = {"notebook": self.notebook, "parameters": self.parameters, "swept": self.swept}
        return json_safe({**identity, "machine": self.ledger.machine, "metrics": metrics})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "_Entry":
        return cls(data["notebook"], dict(data["parameters"]), tuple(data["swept"]), Ledger.from_json(data))


@dataclass(frozen=True)
class Baseline:
    entries: tuple[_Entry, ...]

    def compare(self, run: Run) -> Run:
        if run.own_ending.gave_no_verdict:
            return run
        entry = self._entry_for(run)
        if entry is None:
            findings = dict.fromkeys(run.ledger.metrics, Finding(Verdict.NOT_COMPARABLE, self._lack(run)))
            return replace(run, comparison=Comparison((self._lack(run),), findings))
        changes = list_changes(run.ledger.machine, entry.ledger.machine, "none")
        changes += list_changes(run.parameters, entry.parameters, "its default")
        return replace(run, comparison=Comparison(tuple(changes), compare_ledgers(run.ledger, entry.ledger)))

    def updated(self, runs: list[Run]) -> "Baseline":
        """Each run takes the place of the entry that it would be compared with. Other entries stay."""
        entries = list(self.entries)
        for run in runs:
            new = replace(_Entry.of(run), swept=self._identity(run))
            if old := Baseline(tuple(entries))._entry_for(run):
                entries[entries.index(old)] = new
            else:
                entries.append(new)
        return Baseline(tuple(entries))

    def _entry_for(self, run: Run) -> _Entry | None:
        names = self._identity(run)
        for entry in self._entries_of(run.notebook):
            if all(entry.parameters.get(name) == run.parameters.get(name) for name in names):
                return entry
        return None

    def _lack(self, run: Run) -> str:
        values = f" with this {' and '.join(self._identity(run))}" if self._entries_of(run.notebook) else ""
        return f"the baseline has no run of {run.notebook}{values}"

    def _identity(self, run: Run) -> tuple[str, ...]:
        """Swept parameters tell runs apart. Any other may change, and is then listed as a change."""
        return tuple(sorted(set(run.swept).union(*(entry.swept for entry in self._entries_of(run.notebook)))))

    def _entries_of(self, notebook: str) -> list[_Entry]:
        return [entry for entry in self.entries if entry.notebook == notebook]


def read_baseline(path: Path, notebooks: Iterable[str]) -> Baseline:
    """From a baseline file or a results.json, which must know at least one of the notebooks."""
    if not path.exists():
        raise LabkitError(f"there is no baseline at {path}. `labkit run --update-baseline` makes one")
    document = read_json(path, _KIND)
    with parsing(path, _KIND):
        if "started" in document:
            runs = as_sweeps(Results.from_json(document, path).runs)
            baseline = Baseline(tuple(_Entry.of(run) for run in runs if run.status == Status.PASSED))
        else:
            baseline = _parse(document, path)
        known = dict.fromkeys(entry.notebook for entry in baseline.entries)
    if known.keys().isdisjoint(notebooks):
        raise LabkitError(f"{path} has none of these notebooks. It has: {', '.join(known) or 'no run that passed'}")
    return baseline


def check_update(path: Path, jobs: list[Job]) -> None:
    """Finds, before anything runs, what would stop `update_baseline` or make it lose a run."""
    sources: dict[str, Path] = {}
    for job in jobs:
        if (other := sources.setdefault(job.source.stem, job.source)) != job.source:
            raise LabkitError(f"a baseline knows notebooks by name, so it cannot tell {other} from {job.source}")
    _stored(path)
    make_folder(path.resolve().parent)


def update_baseline(path: Path, results: Results) -> None:
    baseline = _stored(path).updated([run for run in results.runs if run.status == Status.PASSED])
    write_json(path, {"kind": _KIND, "format": FORMAT, "runs": [entry.to_json() for entry in baseline.entries]})


def _stored(path: Path) -> Baseline:
    """Any other file that lies there is refused, and so never overwritten."""
    if not path.exists():
        return Baseline(())
    with parsing(path, _KIND):
        return _parse(read_json(path, _KIND), path)


def _parse(document: dict[str, Any], path: Path) -> Baseline:
    if document.get("kind") != _KIND:
        raise ValueError(f'it lacks "kind": "{_KIND}"')
    require_format(path, document, FORMAT)
    return Baseline(tuple(map(_Entry.from_json, document["runs"])))
