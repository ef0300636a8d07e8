"""A pretrained model's files of weights, read under the names that `transformers` gives its parameters."""

import copy
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from viceroy._base.usage import UsageError

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "BOOL": torch.bool,
}  # fmt: skip


@dataclass(eq=False)
class _Conversion:
    """Stored tensors of which `transformers` makes others, as when it stacks a layer's experts."""

    converter: Any
    first_name: str
    inputs: list[tuple[str, str]] = field(default_factory=list)  # Each key, and the pattern that it matches.


class Source:
    """`model` is a skeleton that nothing has changed. Only the files' headers are read at first."""

    def __init__(self, paths: Sequence[Path], model: Any) -> None:
        self._model = model
        self._places: dict[str, Path | Tensor] = {}
        self._headers: dict[str, Tensor] = {}
        for path in paths:
            self._open(path)
        self._origins: dict[str, str | _Conversion] = {}
        self.found: dict[str, Tensor] = {}
        """The shape and the stored type of each of the model's tensors that the files have."""
        self.unused: list[str] = []
        """The stored tensors for which the model has no place."""
        self._match()

    def _open(self, path: Path) -> None:
        try:
            if path.suffix != ".safetensors":
                tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                self._places |= tensors
                self._headers |= {key: tensor.to("meta") for key, tensor in tensors.items()}
                return
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118, since it is no dict.
                    header, self._places[key] = file.get_slice(key), path
                    dtype = _DTYPES.get(header.get_dtype(), torch.uint8)
                    self._headers[key] = torch.empty(header.get_shape(), dtype=dtype, device="meta")
        except Exception as error:  # Unpickling can raise anything.
            raise UsageError(f"Cannot read {path}: {str(error).partition(chr(10))[0].rstrip('.')}.") from None

    def _match(self) -> None:
        model, expected = self._model, self._model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        conversions: dict[str, _Conversion] = {}
        for key in sorted(self._headers, key=loading.dot_natural_key):  # Experts are stacked in this order.
            name, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, expected
            )
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected:
                self.unused += [key] * (not any(re.search(each, key) for each in ignored))
            elif pattern is None:
                self._origins[name], self.found[name] = key, self._headers[key]
            else:
                converter = [each for each in converters if pattern in each.source_patterns][-1]
                conversions.setdefault(name, _Conversion(converter, name)).inputs.append((key, pattern))
        for conversion in conversions.values():
            for name, tensor in self._convert(conversion, self._headers.__getitem__).items():
                self._origins[name], self.found[name] = conversion, tensor

    def _convert(self, conversion: _Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.inputs:
            converter.add_tensor(conversion.first_name, key, pattern, read(key))
        try:
            made = converter.convert(conversion.first_name, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"The stored tensors do not make up {conversion.first_name}: {error}") from None
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def _read(self, key: str, rows: slice | None = None) -> Tensor:
        if isinstance(place := self._places[key], Tensor):
            return place if rows is None else place[rows]
        with safe_open(place, "pt") as file:
            values: Tensor = file.get_tensor(key) if rows is None else file.get_slice(key)[rows]
        return values

    def stored_names(self) -> dict[str, str]:
        """For each of the model's tensors that the files have, the name under which `found` has it.

        The two differ for a tied weight. Raises UsageError if a parameter is missing or does not fit.
        """
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            aliases.setdefault(tensor, []).append(name)
        stored: dict[str, str] = {}
        for tensor, names in aliases.items():
            is_weight = isinstance(tensor, torch.nn.Parameter)
            if not (name := next((each for each in names if each in self.found), "")):
                if is_weight:
                    raise UsageError(f"The stored weights lack {names[0]}.")
                continue
            if (found := self.found[name]).shape != tensor.shape:
                raise UsageError(
                    f"{name} is {list(found.shape)}, and config.json makes it {list(tensor.shape)}."
                )
            if is_weight and tensor.is_floating_point() and not found.is_floating_point():
                raise UsageError(f"{name} is quantised; give the original model.")
            stored |= dict.fromkeys(names, name)
        return stored

    def has_rows(self, name: str) -> bool:
        """Whether it is stored as it is, so that `rows` can read a part of it."""
        return isinstance(self._origins[name], str) and self.found[name].dim() > 0

    def rows(self, name: str, block: range) -> Tensor:
        """Those rows of a tensor that is stored as it is."""
        key = self._origins[name]
        assert isinstance(key, str)
        return self._read(key, slice(block.start, block.stop))

    def whole(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The named tensors. Only those of one conversion are in memory at a time."""
        wanted: dict[str | _Conversion, list[str]] = {}
        for name in names:
            wanted.setdefault(self._origins[name], []).append(name)
        for origin, group in wanted.items():
            made = (
                {group[0]: self._read(origin)}
                if isinstance(origin, str)
                else self._convert(origin, self._read)
            )
            yield from ((name, made[name]) for name in group)
