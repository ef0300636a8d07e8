"""A contract for import-linter, whose own cannot select modules by a leading underscore."""

import re

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils


def _owner(module: str) -> str:
    """The innermost folder that the module is private to. `viceroy._base` is so for all of `viceroy`."""
    parts = module.split(".")
    private = [index for index, part in enumerate(parts) if re.match("_[^_]", part)]
    return ".".join(parts[: max(private, default=1)])


class PrivateModules(Contract):
    """A module whose name starts with an underscore is imported only from inside its own folder."""

    ignored_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph, verbose):
        """Finds the imports that break it."""
        contract_utils.remove_ignored_imports(graph, self.ignored_imports, contract_utils.AlertLevel.ERROR)
        found = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not f"{importer}.".startswith(f"{_owner(imported)}.")
        ]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check):
        """Prints them."""
        for line in check.metadata["imports"]:
            output.print_error(line)
