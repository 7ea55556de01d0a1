"""Which studies, series and instances a PACS has for a query, also if it cuts its replies short."""

from __future__ import annotations

import calendar
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from radedge.errors import UsageError
from radedge.pacs.base import GoneError, Level, Match, Pacs, Reply
from radedge.pacs.network import PacsError
from radedge.readers.tables import read_table

Span = tuple[int, int]  # Days or seconds. Both ends are in it.

_EVER: Span = (date(1800, 1, 1).toordinal(), date(2999, 12, 31).toordinal())
_ALL_DAY: Span = (0, 86399)
_UID = r"[0-9][0-9.]{0,63}"
_STUDY = "StudyInstanceUID|StudyUID|study"
_STUDY_KEYS = dict.fromkeys(("StudyInstanceUID", "StudyDate", "StudyTime", "NumberOfStudyRelatedSeries"), "")
_SERIES_KEYS = dict.fromkeys(
    ("SeriesInstanceUID", "Modality", "SeriesDescription", "NumberOfSeriesRelatedInstances"), ""
)


class Series(NamedTuple):
    study: str
    uid: str
    instances: Mapping[str, str]
    """By UID, each one's SOP class if the PACS gives it. Empty if it will not list them all."""
    total: int | None
    """How many instances the PACS says that it has."""


@dataclass(frozen=True)
class Query:
    modalities: Sequence[str]
    days: Span = _EVER
    studies: Sequence[str] = ()
    name: str = ""
    """The options that ask for it."""

    @classmethod
    def parse(cls, modalities: str, dates: str | None, table: Path | None) -> Query:
        names = sorted({each.strip().upper() for each in modalities.split(",")})
        if not all(re.fullmatch(r"[A-Z0-9_]{1,16}", each) for each in names):
            raise UsageError(
                f"--modality: {modalities!r} is not a list of codes. Give one such as US or MG,OT."
            )
        if dates and table:
            raise UsageError("Give either --date or --studies.")
        days = _days(dates) if dates else _EVER
        name = f"--modality {','.join(names)}" + (f" --studies {table.resolve()}" if table else "")
        name += " --date {}:{}".format(*map(date.fromordinal, days)) if dates else ""
        return cls(names, days, _studies_in(table) if table else (), name)


class StudySearch:
    """Lists the studies of a query by date.

    A reply that is as long as any before it may have met a limit, so its days, and then its hours, are asked
    for in parts. A shorter reply is known to be whole.
    """

    def __init__(self, pacs: Pacs, query: Query) -> None:
        self._pacs, self._longest, self._has_limit = pacs, 1, False
        self._doubts: list[Reply] = []  # Those that could not be split.
        found: dict[str, Match] = {}
        for modality in query.modalities:
            own = self._search({"ModalitiesInStudy": modality}, query.days)
            self._has_limit |= len(own) > self._longest
            found |= own
        # A PACS may ignore a key.
        within = (each for each in found.values() if _is_within(_day(each), query.days))
        self.studies = sorted(
            within, key=lambda each: [each[key] for key in ("StudyDate", "StudyTime", *each)]
        )

    @property
    def is_whole(self) -> bool:
        at_limit = self._has_limit or is_round(self._longest)
        return not any(each.cut or (at_limit and len(each.matches) == self._longest) for each in self._doubts)

    def _search(self, keys: Match, days: Span) -> dict[str, Match]:
        found: dict[str, Match] = {}
        waiting = [(days, _ALL_DAY)]
        while waiting:
            days, seconds = waiting.pop()
            reply = _find(self._pacs, "STUDY", _STUDY_KEYS | keys | _ranges(days, seconds))
            found |= {each["StudyInstanceUID"]: each for each in reply.matches}
            if not reply.cut and len(reply.matches) < self._longest:
                continue
            self._longest = max(self._longest, len(reply.matches))
            if days[0] < days[1]:
                waiting += [(part, seconds) for part in self._split(reply, days, _day)]
            else:
                waiting += [(days, part) for part in self._split(reply, seconds, _second)]
        return found

    def _split(self, reply: Reply, span: Span, value_of: Callable[[Match], int | None]) -> list[Span]:
        (first, last), values = span, list(map(value_of, reply.matches))
        known = [value for value in values if value is not None]
        usable = first < last and known and first - 1 <= min(known) and max(known) <= last + 1
        if not usable or None in values:
            self._doubts.append(reply)
        if not usable:
            return []
        middle = min(max(median_low(known), first), last)
        return [(a, b) for a, b in ((first, middle - 1), (middle, middle), (middle + 1, last)) if a <= b]


def find_study(pacs: Pacs, uid: str) -> Match | None:
    matches = _find(pacs, "STUDY", _STUDY_KEYS | {"StudyInstanceUID": uid}, 1).matches
    return next((each for each in matches if each["StudyInstanceUID"] == uid), None)


def series_of(pacs: Pacs, study: Match, modalities: Sequence[str]) -> Iterator[Series]:
    """All but radedge's own results. Raises ``PacsError``, after the rest, if any cannot be listed."""
    uid, count = study["StudyInstanceUID"], _count(study["NumberOfStudyRelatedSeries"])
    if not is_uid(uid):
        raise PacsError("the PACS gives it no valid Study Instance UID")
    keys = _SERIES_KEYS | {"StudyInstanceUID": uid}
    matches, cut = _find(pacs, "SERIES", keys, count)
    if not matches:
        raise PacsError("the PACS lists none of its series")
    if cut or (is_round(len(matches)) if count is None else len(matches) < count):
        replies = [_find(pacs, "SERIES", keys | {"Modality": each}) for each in modalities]
        cut = any(each.cut or len(each.matches) >= len(matches) for each in replies)
        matches = [match for each in replies for match in each.matches]
    wanted = {
        each["SeriesInstanceUID"]: _count(each["NumberOfSeriesRelatedInstances"])
        for each in matches
        if each["Modality"].upper() in ("", *modalities) and not _is_own(each)
    }
    for series in sorted(filter(is_uid, wanted)):
        yield _listed(pacs, uid, series, wanted[series])
    if cut:
        raise PacsError("the PACS lists only some of its series. Raise its limit on replies")
    if not all(map(is_uid, wanted)):
        raise PacsError("the PACS gives one of its series no valid Series Instance UID")


def is_uid(text: str) -> bool:
    """Whether it is safe in a path and a URL. Leading zeros are against the standard, but do occur."""
    return bool(re.fullmatch(_UID, text))


def is_round(count: int) -> bool:
    """Whether it is a number that someone would set as a limit."""
    return count >= 50 and (count % 50 == 0 or count.bit_count() == 1)


def _listed(pacs: Pacs, study: str, series: str, count: int | None) -> Series:
    keys = {"StudyInstanceUID": study, "SeriesInstanceUID": series, "SOPInstanceUID": "", "SOPClassUID": ""}
    try:
        matches, cut = _find(pacs, "IMAGE", keys, count)
    except GoneError:
        raise
    except PacsError:  # Some archives answer no query for instances.
        matches, cut = [], True
    instances = {each["SOPInstanceUID"]: each["SOPClassUID"] for each in matches}
    short = cut or is_round(len(instances)) if count is None else len(instances) < count
    if short or not all(map(is_uid, instances)):
        return Series(study, series, {}, count)
    return Series(study, series, dict(sorted(instances.items())), len(instances) or count)


def _find(pacs: Pacs, level: Level, keys: Match, expected: int | None = None) -> Reply:
    return pacs.patiently(partial(pacs.find, level, keys, expected))


def _is_own(series: Match) -> bool:
    """An archive may have given a result the study's modality."""
    return series["SeriesInstanceUID"].startswith("2.25.") and series["SeriesDescription"].startswith(
        "radedge "
    )


def _count(text: str) -> int | None:
    """Some archives answer 0 for what they do not count."""
    return int(text) or None if re.fullmatch(r"[0-9]{1,9}", text) else None


def _day(study: Match) -> int | None:
    with suppress(ValueError):
        digits = re.sub(r"\D", "", study["StudyDate"])
        return date(int(digits[:4]), int(digits[4:6]), int(digits[6:])).toordinal()
    return None


def _second(study: Match) -> int | None:
    if not (found := re.match(r"(\d\d):?(\d\d)?:?(\d\d)?", study["StudyTime"])):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (3600, 60, 1), strict=True))


def _is_within(day: int | None, days: Span) -> bool:
    return day is None or days == _EVER or days[0] <= day <= days[1]


def _ranges(days: Span, seconds: Span) -> Match:
    """Times may have fractions, so their range runs on to the next second."""
    keys = {}
    if days != _EVER:
        keys["StudyDate"] = "-".join(f"{date.fromordinal(day):%Y%m%d}" for day in days)
    if seconds != _ALL_DAY:
        ends = seconds[0], seconds[1] + 1
        keys["StudyTime"] = "-".join(
            f"{s // 3600:02}{s // 60 % 60:02}{s % 60:02}" * (0 < s < 86400) for s in ends
        )
    return keys


def _days(text: str) -> Span:
    ends = re.split(r":|\.\.", re.sub(r"^(\d{8})?-(\d{8})?$", r"\1:\2", text.strip()))
    with suppress(ValueError):
        first, last = (_period(end)[side] for side, end in ((0, ends[0]), (1, ends[-1])))
        if len(ends) <= 2 and _EVER[0] <= first <= last <= _EVER[1]:
            return first, last
    raise UsageError(
        f"--date: {text!r} is no date or range. Give one such as 2024-03-01, 2024 or 2023-07-01:2024-06-30."
    )


def _period(text: str) -> Span:
    """Of a year, a month or a day."""
    if not text.strip():
        return _EVER
    if not (found := re.fullmatch(r"(\d{4})(?:-?(\d\d)(?:-?(\d\d))?)?", text.strip())):
        raise ValueError(text)
    year, month, day = (int(part) if part else None for part in found.groups())
    assert year is not None
    first = date(year, 1 if month is None else month, 1 if day is None else day)
    last = date(year, month or 12, day or calendar.monthrange(year, month or 12)[1])
    return first.toordinal(), last.toordinal()


def _studies_in(table: Path) -> list[str]:
    rows = read_table(table, [_STUDY], bare=rf'\s*"?{_UID}"?\s*')
    for row in rows:
        if row[_STUDY] and not is_uid(row[_STUDY]):
            raise row.error(
                _STUDY, "it is no UID. Give Study Instance UIDs, which have only digits and dots."
            )
    if not (studies := list(dict.fromkeys(filter(None, (row[_STUDY] for row in rows))))):
        raise UsageError(f"{table}: it lists no study. Give one Study Instance UID on each line.")
    return studies
