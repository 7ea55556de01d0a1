"""Text in a result: the source's goes over byte for byte, and radedge's own fits itself to that.

Scanners often declare the wrong character set, or none. Decoding a name and encoding it again would then
change it, and a PACS would file the result under another patient, or refuse it.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from contextlib import suppress

from pydicom import config
from pydicom.charset import convert_encodings, decode_bytes, default_encoding, encode_string
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.dataset import Dataset
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, STR_VR

from radedge.readers.dicom.values import words

_UTF_8, _ESCAPE, _LONG_STRING = "ISO_IR 192", b"\x1b", 64


def verbatim(source: Dataset, wanted: Iterable[str | BaseTag]) -> Dataset:
    """Text and sequences of it, undecoded. Call it before anything else reads them from ``source``."""
    copy = Dataset()
    for tag in (tag for tag in map(Tag, wanted) if tag in source and dictionary_has_tag(tag)):
        with suppress(Exception):  # pydicom has no one error for a bad value, which then counts as absent.
            element, kind = source.get_item(tag), dictionary_VR(tag)
            if kind == "SQ":
                copy.add_new(tag, kind, [verbatim(item, list(item.keys())) for item in source[tag].value])
            elif kind in CUSTOMIZABLE_CHARSET_VR and isinstance(element, RawDataElement):
                copy.add(DataElement(tag, kind, element.value or b"", validation_mode=config.IGNORE))
            elif kind in STR_VR:
                copy.add(DataElement(tag, kind, source[tag].value, validation_mode=config.IGNORE))
    return copy


def join(result: Dataset, copied: Dataset) -> None:
    """Adds what ``verbatim`` gave. Its character set stays, unless UTF-8 is needed and means the same."""
    own = [each for each in _texts(result) if not str(each.value).isascii()]
    declared = words(copied, "SpecificCharacterSet")
    widen = bool(own) and all(_is_plain(each, declared) for each in _texts(copied))
    for element in own:
        element.value = _fitted(str(element.value), [_UTF_8] if widen else declared)
    result.update(copied)
    if widen:
        result.SpecificCharacterSet = _UTF_8


def one_line(text: str, limit: int = _LONG_STRING) -> str:
    """A backslash would part it into several values. The limit is in bytes, as many archives count it."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text.replace("\\", "/")).split())
    return text if len(text.encode()) <= limit else text.encode()[: limit - 3].decode(errors="ignore") + "..."


def _texts(dataset: Dataset) -> list[DataElement]:
    return [each for each in dataset.iterall() if each.VR in CUSTOMIZABLE_CHARSET_VR and not each.is_empty]


def _is_plain(element: DataElement, declared: list[str]) -> bool:
    values = element.value if element.VM > 1 else [element.value]
    parts = [getattr(value, "original_string", value) for value in values]
    return declared == [_UTF_8] or all(part.isascii() and _ESCAPE not in part for part in parts)


def _fitted(text: str, declared: list[str]) -> str:
    """Letters that the character set lacks lose their accents, or else become question marks."""
    encodings = convert_encodings(declared)

    def fit(letter: str) -> str:
        # pydicom takes the default set for Latin-1, but it is ASCII.
        possible = encodings[0] != default_encoding or ord(letter) > 0xFF
        with suppress(UnicodeError, LookupError):
            if possible and decode_bytes(encode_string(letter, encodings), encodings, set()) == letter:
                return letter
        return unicodedata.normalize("NFKD", letter)[0].encode("ascii", "replace").decode()

    return "".join(letter if letter.isascii() else fit(letter) for letter in text)
