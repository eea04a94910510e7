"""Reads the parameters, modules and buffers of many modules at once."""

import gc
import operator
from collections.abc import Iterable
from typing import Any

from torch import nn


class Registered:
    """Lists, in no useful order, what some modules hold at the moment. It is cheap enough for every step."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes: list[dict[str, Any]] = []
        self._scripted: list[nn.Module] = []
        for module in modules:
            if isinstance(vars(module).get("_parameters"), dict):
                self._attributes.append(vars(module))
            else:
                self._scripted.append(module)

    def parameters_and_modules(self) -> list[object]:
        return self._list("_parameters") + self._list("_modules")

    def buffers(self) -> list[object]:
        return self._list("_buffers")

    def _list(self, kind: str) -> list[object]:
        # The dictionaries cannot be kept, since a module may be given new ones, as `Sequential` is by `del`.
        # The collector reads all their values in one call, which is quicker than a loop in Python.
        values = gc.get_referents(*map(operator.itemgetter(kind), self._attributes))
        for module in self._scripted:
            values += getattr(module, kind).values()
        return values
