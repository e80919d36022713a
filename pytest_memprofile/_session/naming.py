"""Names a test's instances. Default names are numbered within the test, not within the run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._data.figures import SHARED, Figures
from pytest_memprofile._data.names import number_in, numbered
from pytest_memprofile._data.profile import name_and_rank
from pytest_memprofile._data.upgrade import are_numbered_in_run
from pytest_memprofile._session.sharing import Use


def named(uses: Sequence[Use], stored: Mapping[str, Figures], *, recording: bool) -> list[Use]:
    """The uses that are the test's, under the names by which `stored` would know them."""
    entries = {name_and_rank(key)[0]: figures for key, figures in stored.items()}
    own = _with_expected(uses, entries)
    names = {id(use): use.ranks[0].name for use in own if use.history.stem is None}
    for stem in dict.fromkeys(use.history.stem for use in own if use.history.stem is not None):
        group = [use for use in own if use.history.stem == stem]
        taken = set(names.values())
        known = sorted((n, name) for name in entries.keys() - taken if (n := number_in(name, stem)))
        chosen: list[str] = []
        for _ in group:
            chosen.append(numbered(stem, {*taken, *chosen}))
        in_run, candidates = [use.ranks[0].name for use in group], [name for _, name in known]
        if not recording and are_numbered_in_run({n: entries[n] for n in candidates}, in_run):
            chosen = in_run
        elif len(candidates) == len(group):
            chosen = candidates
        names.update(zip(map(id, group), chosen, strict=True))
    return [
        replace(use, ranks=[replace(rank, name=names[id(use)]) for rank in use.ranks])
        for use in own
    ]


def _with_expected(uses: Sequence[Use], entries: Mapping[str, Figures]) -> list[Use]:
    """An idle instance answers for an entry that the test got by being the one to start it."""
    own = [use for use in uses if use.involved]
    for use in uses:
        stem, name = use.history.stem, use.ranks[0].name
        if use.involved or use.closed:
            continue
        like = [f for key, f in entries.items() if (number_in(key, stem) if stem else key == name)]
        answered = sum(other.history.stem == stem for other in own) if stem else 0
        identities = {figures.context.get(SHARED) for figures in like}
        if len(like) > answered and identities & {None, use.history.identity}:
            own.append(use)
    return [use for use in uses if any(use is other for other in own)]
