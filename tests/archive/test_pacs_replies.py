"""Reading a PACS's replies: dates, lists that are cut short, and multipart messages."""

import random
from datetime import date

import pytest

from radedge.errors import UsageError
from radedge.pacs.base import Reply
from radedge.pacs.dicomweb import split_parts
from radedge.pacs.query import Query, StudySearch


class Limited:
    """Matches ranges as text, as many archives do, and gives any ``limit`` of the matches."""

    def __init__(self, moments, limit, chance):
        self.limit, self.chance, self.queries = limit, chance, 0
        self.studies = [
            {"StudyInstanceUID": f"1.{number}", "StudyDate": day, "StudyTime": time}
            for number, (day, time) in enumerate(moments)
        ]

    def patiently(self, action):
        return action()

    def find(self, level, keys, expected=None):
        self.queries += 1
        found = self.studies
        for key in (key for key in ("StudyDate", "StudyTime") if keys[key]):
            first, last = keys[key].split("-")
            found = [each for each in found if each[key] and first <= each[key] <= (last or "9")]
        return Reply(self.chance.sample(found, min(self.limit, len(found))))


@pytest.mark.parametrize("seed", range(40))
def test_a_list_of_studies_is_whole_or_says_that_it_is_not(seed):
    chance = random.Random(seed)
    days = [
        f"2024{chance.randint(1, 12):02}{chance.randint(1, 28):02}" for _ in range(chance.choice([1, 3, 30]))
    ]
    times = (f"{s // 3600:02}{s // 60 % 60:02}{s % 60:02}" for s in chance.sample(range(0, 86400, 3), 120))
    moments = [(chance.choice(days), chance.choice([time, time[:4], f"{time}.25"])) for time in times]
    pacs = Limited(moments, chance.choice([7, 20, 50, 1000]), chance)
    search = StudySearch(pacs, Query.parse("US", chance.choice([None, "2024"]), None))
    assert len(search.studies) == 120
    assert search.is_whole
    assert pacs.queries < 120


@pytest.mark.parametrize(("count", "whole"), [(99, True), (130, False)])
@pytest.mark.parametrize("moment", [("20000101", ""), ("", ""), ("20000101", "000000")])
def test_studies_with_one_date_and_time_cannot_be_listed_past_the_limit(moment, count, whole):
    search = StudySearch(Limited([moment] * count, 100, random.Random(0)), Query(["US"]))
    assert search.is_whole == whole


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2024", "2024-01-01", "2024-12-31"),
        ("2024-02", "2024-02-01", "2024-02-29"),
        ("20240203", "2024-02-03", "2024-02-03"),
        ("20240203-20240305", "2024-02-03", "2024-03-05"),
        ("2023-07..2024-06", "2023-07-01", "2024-06-30"),
        ("2023-07-04:", "2023-07-04", "2999-12-31"),
    ],
)
def test_dates_as_people_write_them(text, first, last):
    assert [str(date.fromordinal(day)) for day in Query.parse("us", text, None).days] == [first, last]


@pytest.mark.parametrize("text", ["2024-13", "2024-02-00", "2025:2024", "01/02/2024", "2023-2024", "1:2:3"])
def test_a_doubtful_date_is_refused(text):
    with pytest.raises(UsageError, match="--date"):
        Query.parse("US", text, None)


@pytest.mark.parametrize("seed", range(30))
def test_parts_are_the_same_in_any_chunks_and_a_cut_message_is_refused(seed):
    def parts(message):
        step = chance.choice([1, 3, 17, 1000])
        found = [b""]
        for piece in split_parts((message[at : at + step] for at in range(0, len(message), step)), b"xy"):
            found[-1:] = [found[-1], b""] if piece is None else [found[-1] + piece]
        return found[:-1]

    chance = random.Random(seed)
    words = [b"\r\n", b"--", b"\r\n--x", b"\0"]
    bodies = [b"".join(chance.choices(words, k=chance.randrange(12))) for _ in range(chance.randint(1, 3))]
    heads = [b"", b"Content-Type: application/dicom\r\n"]
    message = chance.choice([b"", b"\r\n", b"A preamble\r\n"])
    message += b"".join(b"--xy\r\n" + chance.choice(heads) + b"\r\n" + body + b"\r\n" for body in bodies)
    assert parts(message + b"--xy--\r\n") == bodies
    with pytest.raises(ValueError, match="no end"):
        parts((message + b"--xy-")[: chance.randrange(len(message) + 6)])
