"""The state of a job's optimizers, whatever it holds and whenever it appears."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from viceroy._base.tensors import PLAIN, is_dense, local, parts_of
from viceroy.ft._state import forms, snapshot
from viceroy.ft._state.forms import Form, address_of, alias, form_of

Path = tuple[Any, ...]
"""An optimizer's name; a parameter's, or one of the two below; and the keys from there on."""
_ATTRIBUTES = ".attributes"
_OTHER_KEYS = ".state"
_NOT_ATTRIBUTES = ("state", "param_groups", "defaults")
_NOT_SETTINGS = ("params", "param_names")

_Found = tuple[Path, Any, Any, Tensor]  # Its holder's path, its key, its holder and itself.


@dataclass
class Home:
    """The memory in which peers find one tensor of the state."""

    tensor: Tensor
    """An object of our own, since the optimizer may point its own at other memory."""
    form: Form
    parameter: Tensor | None


def _is_tensors(value: object) -> bool:
    if not isinstance(value, Tensor) and type(value) not in (dict, list):
        return False
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    keys_are_plain = type(value) is not dict or all(isinstance(key, str | int) for key in value)
    are_tensors = all(isinstance(each, Tensor) and not isinstance(each, nn.Parameter) for each in items)
    return bool(items) and are_tensors and keys_are_plain


def _numbers(optimizer: Optimizer) -> dict[str, Any]:
    """Torch's own flags are private."""
    return {
        key: value
        for key, value in vars(optimizer).items()
        if type(value) in (int, float) or (type(value) is bool and key[0] != "_")
    }


class Optimizers:
    """Tensors are read in place, and the rest travels in the snapshot, with a table of the tensors.

    An optimizer that puts a new tensor in an old one's place has it copied into the old one's memory.
    With `scalars_in_place` false, tensors with no dimension travel in the snapshot too.
    """

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        parameters: Mapping[str, Tensor],
        device: torch.device,
        scalars_in_place: bool,
    ) -> None:
        self.all = dict(optimizers)
        self._parameters, self._device, self._scalars_in_place = parameters, device, scalars_in_place
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._first_numbers = {name: _numbers(each) for name, each in self.all.items()}
        self._group_ids = self._ids_in_groups()
        self._first_groups = self._groups = self._names_in_groups()
        self.homes: dict[Path, Home] = {}
        """A change replaces this dict."""
        self._seen: list[tuple[Path, Any, object]] = []
        self._table = b""
        self.is_borrowed: Callable[[Tensor], bool] = lambda tensor: False
        """Whether that memory will be used for something else, as a gradient's is."""

    def _ids_in_groups(self) -> list[list[list[int]]]:
        return [[list(map(id, group["params"])) for group in each.param_groups] for each in self.all.values()]

    def _names_in_groups(self) -> dict[str, list[list[str]]]:
        try:
            return {
                name: [[self._names[each] for each in group] for group in groups]
                for name, groups in zip(self.all, self._group_ids, strict=True)
            }
        except KeyError:
            raise ValueError(
                "the optimizer has parameters that are not the model's; make it after any sharding, "
                "and put all that it trains in one module"
            ) from None

    def _strip(self, holder: Any, keys: Iterable[Any], path: Path, found: list[_Found]) -> dict[Any, Any]:
        """What it has under those keys, without the tensors that are read in place."""
        rest = {}
        for key in keys:
            value = holder[key]
            if type(value) is Tensor or isinstance(value, Tensor):  # The first test is much the faster.
                if not value.is_sparse and (self._scalars_in_place or value.dim()):
                    found.append((path, key, holder, value))
                    continue
                if not value.is_cpu:
                    self._on_device.append((*path, key))
            elif type(value) is dict:
                value = self._strip(value, value, (*path, key), found)
            elif type(value) is list:
                items = self._strip(value, range(len(value)), (*path, key), found)
                value = [items.get(index) for index in range(len(value))]
            rest[key] = value
        return rest

    def _survey(self) -> tuple[dict[str, Any], list[_Found]]:
        found: list[_Found] = []
        self._on_device: list[Path] = []
        loose = {}
        for name, optimizer in self.all.items():
            trees: dict[str, Any] = {}
            others = []
            for key, state in optimizer.state.items():
                if (owner := self._names.get(id(key))) is None:
                    others.append(key)
                elif state:
                    trees[owner] = self._strip(state, state, (name, owner), found)
            trees[_OTHER_KEYS] = self._strip(optimizer.state, others, (name, _OTHER_KEYS), found)
            # A number that has stayed as it was given is a setting, which the script may change for a resume.
            first, attributes = self._first_numbers[name], vars(optimizer)
            keys = [key for key, value in _numbers(optimizer).items() if first.get(key) != value]
            keys += [
                key for key, value in attributes.items() if key not in _NOT_ATTRIBUTES and _is_tensors(value)
            ]
            trees[_ATTRIBUTES] = self._strip(attributes, keys, (name, _ATTRIBUTES), found)
            loose[name] = trees
        return loose, found

    def capture(self) -> tuple[dict[str, Any], bool]:
        """Returns its part of a snapshot, and whether `homes` has changed."""
        loose, found = self._survey()
        changed = False
        if [
            (path, key, address_of(tensor)) for path, key, _, tensor in found
        ] != self._seen or not self._table:
            changed = self._rehouse(found)
        if (ids := self._ids_in_groups()) != self._group_ids:
            self._group_ids = ids
            self._groups = self._names_in_groups()
        settings = {
            name: [{k: v for k, v in group.items() if k not in _NOT_SETTINGS} for group in each.param_groups]
            for name, each in self.all.items()
        }
        regrouped = {
            name: groups for name, groups in self._groups.items() if groups != self._first_groups[name]
        }
        saved = {"table": self._table, "state": loose, "on_device": self._on_device, "settings": settings}
        return saved | {"groups": regrouped}, changed

    def return_home(self) -> None:
        """Between two snapshots. Tensors that are new stay unknown to peers until the next."""
        found = self._survey()[1]
        if [(path, key, address_of(tensor)) for path, key, _, tensor in found] != self._seen:
            self._copy_home([each for each in found if self._fits_home(each)])

    def _fits_home(self, found: _Found) -> bool:
        path, key, _, tensor = found
        home = self.homes.get((*path, key))
        return home is not None and form_of(tensor, home.parameter) == home.form

    @torch.no_grad()
    def _copy_home(self, found: list[_Found]) -> None:
        moves = [(each, self.homes[(*each[0], each[1])]) for each in found]
        moves = [(each, home) for each, home in moves if address_of(each[3]) != address_of(home.tensor)]
        taken = {part.data_ptr() for _, home in moves for _, part in parts_of(home.tensor)}
        # One key may have been given another's old tensor.
        sources = [
            [part.clone() if part.data_ptr() in taken else part for _, part in parts_of(each[3])]
            for each, _ in moves
        ]
        for ((_, key, holder, _), home), parts in zip(moves, sources, strict=True):
            for (_, target), source in zip(parts_of(home.tensor), parts, strict=True):
                target.copy_(source)
            holder[key] = alias(home.tensor)

    @torch.no_grad()
    def _rehouse(self, found: list[_Found]) -> bool:
        """Tensors are listed in an order that depends only on their paths, so all replicas agree on it."""
        first_paths: dict[int, Path] = {}
        table: list[tuple[Path, Form]] = []
        owners: dict[Path, _Found] = {}
        for each in sorted(found, key=lambda each: repr((*each[0], each[1]))):
            path = (*each[0], each[1])
            if first_paths.setdefault(id(each[3]), path) == path:
                owners[path] = each
        staying = {path: self.homes[path] for path, each in owners.items() if self._fits_home(each)}
        taken = {part.data_ptr() for home in staying.values() for _, part in parts_of(home.tensor)}
        homes = {}
        for path, (_, key, holder, tensor) in owners.items():
            if path not in staying:
                part = local(tensor)
                if type(part) in PLAIN and (
                    part.data_ptr() in taken or self.is_borrowed(part) or not is_dense(part)
                ):
                    holder[key] = tensor = tensor.clone()
                parameter = self._parameters.get(path[1])
                homes[path] = Home(alias(tensor), form_of(tensor, parameter), parameter)
            homes[path] = staying.get(path) or homes[path]
            table.append((path, homes[path].form))
        self._copy_home([owners[path] for path in staying])
        for path, key, holder, tensor in sorted(found, key=lambda each: repr((*each[0], each[1]))):
            if (first := first_paths[id(tensor)]) != (*path, key):
                holder[key] = owners[first][2][owners[first][1]]
                table.append(((*path, key), ("same", first)))
        changed = not len(staying) == len(homes) == len(self.homes)
        self.homes, self._table = homes, snapshot.encode(table)
        self._seen = [(path, key, address_of(holder[key])) for path, key, holder, _ in found]
        return changed

    @torch.no_grad()
    def load(self, saved: dict[str, Any]) -> tuple[bool, bool]:
        """Returns whether `homes` has changed, and whether any is new, and so holds only zeros."""
        homes, blank = dict(self.homes), False
        table = snapshot.decode(saved["table"])
        if saved["table"] != self._table:
            homes = {}
            for path, form in table:
                if form[0] != "same":
                    home, parameter = self.homes.get(path), self._parameters.get(path[1])
                    if not home or home.form != form:
                        home, blank = Home(forms.zeros(form, parameter, self._device), form, parameter), True
                    homes[path] = home
        trees = saved["state"]
        tensors = {path: alias(home.tensor) for path, home in homes.items()}
        for path, form in table:
            self._holder(trees, path)[path[-1]] = tensors[form[1] if form[0] == "same" else path]
        for path in saved["on_device"]:
            holder = self._holder(trees, path)
            holder[path[-1]] = holder[path[-1]].to(self._device)
        for name, optimizer in self.all.items():
            self._load_groups(
                name, saved["groups"].get(name, self._first_groups[name]), saved["settings"][name]
            )
            attributes, others = trees[name].pop(_ATTRIBUTES), trees[name].pop(_OTHER_KEYS)
            vars(optimizer).update(self._first_numbers[name] | attributes)
            optimizer.state.clear()
            optimizer.state.update({self._parameters[owner]: tree for owner, tree in trees[name].items()})
            optimizer.state.update(others)
        changed = blank or len(homes) != len(self.homes)
        self.homes, self._table, self._seen = homes, saved["table"], []
        return changed, blank

    @staticmethod
    def _holder(trees: Any, path: Path) -> Any:
        for key in path[:-1]:
            trees = trees[key]
        return trees

    def _load_groups(self, name: str, members: list[list[str]], settings: list[dict[str, Any]]) -> None:
        groups = self.all[name].param_groups
        if len(members) != len(settings):
            raise ValueError(f"{name} had {len(settings)} parameter groups, and now has {len(members)}")
        groups[:] = [*groups, *({} for _ in settings)][: len(settings)]
        for group, names, values in zip(groups, members, settings, strict=True):
            group.setdefault("params", [])[:] = [self._parameters[each] for each in names]
            if "param_names" in groups[0]:
                group.setdefault("param_names", list(names))
            for key, value in values.items():
                old = group.get(key)
                if isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape:
                    old.copy_(value)  # A scheduler or a compiled step may hold it.
                else:
                    group[key] = (
                        value.to(self._device) if isinstance(value, Tensor) and value.dim() else value
                    )
