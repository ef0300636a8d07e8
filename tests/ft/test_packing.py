"""What a checkpoint's packed variables can make a restart build."""

import collections
import enum
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from viceroy.ft._state import generators
from viceroy.ft._state.snapshot import decode, encode
from viceroy.ft.packing import ABSENT, Merger, Packer

made = []


class Imported:
    """Stands for a library's class. It only notes that it was made."""

    __module__ = "a_library"

    def __new__(cls, *args):
        made.append(args)
        return super().__new__(cls)


class ImportedList(Imported, list):
    __module__ = "a_library"


library = ModuleType("a_library")
library.Imported = Imported


class Own:
    class Scores(list):
        pass

    class Phase(enum.Enum):
        LATE = 1


def merged(current, packed):
    return Merger()(current, decode(encode(packed)))


def uses_of(name):
    """Each place where packed data names a class."""
    return [
        ("sequence", name, [1], None),
        ("dict", name, [], None),
        ("dict", ("collections", "defaultdict"), [], name),
        ("object", name, {"changed": True}),
        ("enum", name, "LATE"),
    ]


@pytest.mark.parametrize("name", ["Imported", "ImportedList", "library.Imported", "made.Imported"])
def test_a_class_that_the_script_has_only_imported_is_not_built(name):
    made.clear()
    values = [merged(ABSENT, packed) for packed in uses_of((__name__, name))]
    assert values == [(1,), {}, {}, ABSENT, ABSENT]
    assert values[2].default_factory is None
    assert not made


def test_a_librarys_object_in_a_variable_is_neither_built_again_nor_changed():
    current = Imported()
    made.clear()
    for packed in uses_of(("a_library", "Imported")):
        merged(current, packed)
    assert not made
    assert not vars(current)


def test_a_class_of_the_script_is_built_only_as_what_it_is():
    sequence, mapping, _, own, member = (merged(ABSENT, packed) for packed in uses_of((__name__, "Own")))
    assert (sequence, mapping, type(own), member) == ((1,), {}, Own, ABSENT)


def test_containers_and_the_scripts_nested_classes_come_back():
    values = [Own.Scores([1]), Own.Phase.LATE, collections.deque([1]), collections.Counter("a")]
    values += [collections.OrderedDict(a=1), collections.defaultdict(Own), SimpleNamespace(a=1), {1}]
    back = merged(ABSENT, Packer()(values))
    assert back == values
    assert list(map(type, back)) == list(map(type, values))
    assert back[5].default_factory is Own


def test_a_generators_state_names_only_a_bit_generator(monkeypatch):
    monkeypatch.setattr(np.random, "Imported", Imported, raising=False)
    made.clear()
    packed = ("generator", generators.KINDS.index(np.random.Generator), None, {"bit_generator": "Imported"})
    with pytest.raises(ValueError, match="Imported is not a bit generator"):
        merged(ABSENT, packed)
    assert not made
    assert merged(ABSENT, Packer()(np.random.default_rng(7))).random() == np.random.default_rng(7).random()
