"""Class names, which people and operating systems spell in more than one way."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import category, normalize

from paceline import log
from paceline.errors import InputError
from paceline.text import format_list

_OTHER_WIDTH = re.compile("[\uff01-\uffee]+")  # as East Asian keyboards type Latin letters


def normalize_name(name: str) -> str:
    """A class's name as it is shown and stored: in Unicode's composed form, with single spaces and none around it."""
    return normalize("NFC", " ".join(name.split()))


def class_key(name: str) -> str:
    """Equal for names of one class. A single letter keeps its case, since data sets of characters tell A from a."""
    parts = _OTHER_WIDTH.sub(lambda letters: normalize("NFKC", letters[0]), normalize_name(name)).split("/")
    return "/".join(part if len(part) == 1 else normalize("NFC", normalize("NFD", part).casefold()) for part in parts)


def same_classes(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether each number stands for the same class in both."""
    return list(map(class_key, names)) == list(map(class_key, others))


class ClassNames:
    """Numbers classes in the order in which they come, and shows each as it was first spelled.

    With `known`, the names of the training data or of a model, those keep their numbers and no class can be added.
    If two of them are spellings of one name, they stay two classes, and only an exact spelling finds either.
    """

    def __init__(self, known: Sequence[str] | None = None) -> None:
        self.names, self.is_fixed = list(known or ()), known is not None
        self.merged: dict[str, str] = {}
        """Each further spelling of an added class, with the one that is shown."""
        self._by_spelling: dict[str, int] = {}
        self._by_key: dict[str, list[int]] = {}
        for number, name in enumerate(self.names):
            self._by_spelling.setdefault(name, number)
            self._by_key.setdefault(class_key(name), []).append(number)

    def find(self, name: str) -> int | None:
        if name in self._by_spelling:
            return self._by_spelling[name]
        numbers = self._by_key.get(class_key(name), [])
        if len(numbers) > 1:
            numbers = [number for number in numbers if normalize_name(self.names[number]) == normalize_name(name)]
        return numbers[0] if len(numbers) == 1 else None

    def number(self, name: str, origin: str, fix: str = "Rename or remove it.") -> int:
        """Adds the class if it is new, or else refuses it with a message that starts with `origin`."""
        if name in self._by_spelling:
            return self._by_spelling[name]
        if (number := self.find(name)) is None:
            if self.is_fixed:
                raise self._error(name, origin, fix)
            number = len(self.names)
            self.names.append(normalize_name(name))
            self._by_key[class_key(name)] = [number]
        elif not self.is_fixed:
            self.merged[name] = self.names[number]
        self._by_spelling[name] = number
        return number

    def add_sorted(self, names: Iterable[str]) -> None:
        """In the order of torchvision's `ImageFolder`. It adds nothing to known names."""
        for name in () if self.is_fixed else sorted(set(names)):
            self.number(name, origin="")

    def describe_merges(self) -> str | None:
        """A sentence for the user, if a class was spelled in several ways, or may have been."""
        sentences = []
        if pairs := format_list([f"{spelling!r} is {shown!r}" for spelling, shown in self.merged.items()]):
            sentences.append(f"names that differ only in letter case, spacing or Unicode form are one class: {pairs}")
        if pairs := format_list(self._similar_names()):
            sentences.append(f"names that differ in punctuation alone are still two classes: {pairs}")
        return "; ".join(sentences) or None

    def warn_of_merges(self, source: object) -> None:
        if merges := self.describe_merges():
            log.warning(f"in {source}, {merges}.")

    def _similar_names(self) -> list[str]:
        firsts: dict[str, str] = {}
        pairs = []
        for name in () if self.is_fixed else self.names:
            letters = "".join(mark for mark in class_key(name) if category(mark)[0] not in "CPZ")
            if any(map(str.isalpha, letters)) and (first := firsts.setdefault(letters, name)) != name:
                pairs.append(f"{first!r} and {name!r}")
        return pairs

    def _error(self, name: str, origin: str, fix: str) -> InputError:
        if alike := [ascii(self.names[number]) for number in self._by_key.get(class_key(name), [])]:
            return InputError(
                f"{origin} has the class {name!r}, which could be the training data's {' or '.join(alike)}. "
                "Spell it as one of those."
            )
        return InputError(
            f"{origin} has the class {name!r}, which is not one of the {len(self.names)} classes of the training "
            f"data ({format_list(self.names)}). {fix}"
        )
