"""Reads an entry's source, to tell which of its imports can be done before it starts."""

import ast
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

from isorun.config.code import parse_source
from isorun.worker.preload import is_installed, package_of

_NO_LIBRARIES = {*sys.stdlib_module_names, "isorun"}
# Functions that module-level code often calls, and that change nothing which a later import could notice.
# fmt: off
_HARMLESS_CALLS = {
    "getLogger", "get_logger", "Path", "resolve", "abspath", "realpath", "dirname", "join", "getenv", "get", "field",
    "TypeVar", "namedtuple", "dict", "list", "tuple", "set", "frozenset", "range", "len", "int", "float", "str",
}
# fmt: on
_MAX_FILES = 300


class EntryImports(NamedTuple):
    """The libraries that an entry imports before it does anything else.

    A warm worker can import them before the run starts.
    """

    # The libraries that the entry imports before any statement with a side effect, in order. Each is `module`, or
    # `module:a,b` for `from module import a, b`.
    leading: tuple[str, ...] = ()
    # True if the entry might change os.environ or sys.path before it imports a library. Only `leading` is then
    # preloaded.
    steers_the_rest: bool = False
    sources: tuple[Path, ...] = ()  # the source files that were parsed to find these imports


def read_imports(file: Path, function: str, folders: Sequence[Path]) -> EntryImports:
    """Returns the libraries that an entry imports before its first statement with a side effect.

    These can be preloaded. The user's own modules are looked for in `folders`, in order.
    """
    reader = _LeadingImports([folder for folder in folders if not is_installed(str(folder))])
    if file.is_relative_to(folders[0]) and not is_installed(str(file)):
        reader.follow_entry(file, function)
    leading = tuple(dict.fromkeys(reader.found + reader.loaded_by_optimizers()))
    return EntryImports(leading, _may_change_env_before_import(file), (file, *reader.sources))


class _LeadingImports:
    """Collects the libraries that an entry imports before its first statement with a side effect.

    It reads the code in execution order. The `_follow...` methods return False on reaching a statement that could have
    a side effect.
    """

    def __init__(self, folders: list[Path]) -> None:
        self.found: list[str] = []
        self._folders = folders
        self.sources: dict[Path, ast.Module] = {}

    def follow_entry(self, file: Path, function: str) -> None:
        """Collects imports from the entry's `__init__.py` files, then its own file, then its function."""
        top = self._folders[0]
        packages = filter(
            Path.is_file, (top / above / "__init__.py" for above in file.relative_to(top).parents[-2::-1])
        )
        if all(map(self._follow_file, packages)) and self._follow_file(file, is_main=not function):
            named = [node for node in self.sources[file].body if getattr(node, "name", None) == function]
            if named and isinstance(called := named[-1], ast.FunctionDef) and not called.decorator_list:
                self._follow(called.body, file)

    def loaded_by_optimizers(self) -> list[str]:
        """Returns `["torch._dynamo"]` if the entry uses `torch.optim`, so that this module is preloaded too.

        torch imports it when the first optimizer is created. Returns [] if the code sets an environment variable, or
        imports other libraries or project files after its leading imports, since those could affect how `torch._dynamo`
        loads.
        """
        nodes = [(file, node) for file, source in self.sources.items() for node in ast.walk(source)]
        packages = set(map(package_of, self.found))
        if "torch" not in packages or any(_sets_env_variable(node) for _, node in nodes):
            return []
        imported = [module for file, node in nodes if _is_import(node) for module in self._resolve(node, file)]
        if not all(
            module in self.sources if isinstance(module, Path) else package_of(module) in packages
            for module in imported
        ):
            return []
        names = {getattr(node, "attr", getattr(node, "id", None)) for _, node in nodes}
        return ["torch._dynamo"] if "optim" in names or any("torch.optim" in module for module in self.found) else []

    def _follow_file(self, file: Path, *, is_main: bool = False) -> bool:
        """Collects a project file's imports, up to the first statement that could have a side effect.

        Returns False if there is such a statement, if the file cannot be parsed, or if too many files have been read.
        """
        if file in self.sources:
            return True
        if len(self.sources) >= _MAX_FILES or not (source := parse_source(file)):
            return False
        self.sources[file] = source
        return self._follow(source.body, file, is_main=is_main)

    def _follow(self, statements: Sequence[ast.stmt], file: Path, *, is_main: bool = False) -> bool:
        """Collects these statements' imports in order. Stops and returns False at a possible side effect."""
        return all(self._follow_statement(statement, file, is_main=is_main) for statement in statements)

    def _follow_statement(self, statement: ast.stmt, file: Path, *, is_main: bool) -> bool:
        """Collects one statement's imports.

        Returns False if it could have a side effect. The body of `if __name__ == "__main__"` is read only if `is_main`.
        """
        if _is_import(statement):
            for imported in self._resolve(statement, file):
                if isinstance(imported, str):
                    self.found.append(imported)
                elif not self._follow_file(imported):
                    return False
            return True
        if isinstance(statement, ast.If):
            test = ast.unparse(statement.test)
            if test == "__name__ == '__main__'" or test.endswith("TYPE_CHECKING"):
                return self._follow(statement.body if is_main and "__main__" in test else statement.orelse, file)
        return not any(map(_has_effect, _nodes_outside_function_bodies(statement)))

    def _resolve(self, statement: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path | str]:
        """Yields the project files that an import statement runs, or the name of the library that it imports.

        The standard library and isorun are left out.
        """
        if isinstance(statement, ast.Import):
            level = 0
            imports = [(alias.name, list[str]()) for alias in statement.names]
        else:
            level = statement.level
            imports = [(statement.module or "", [alias.name for alias in statement.names])]
        starts = file.parents[level - 1 : level] if level else self._folders
        for module, names in imports:
            files = next(filter(None, (_files_run_by_import(start, module, names) for start in starts)), [])
            yield from files
            if not files and not level and package_of(module) not in _NO_LIBRARIES:
                yield f"{module}:{','.join(names)}" if names else module


def _files_run_by_import(folder: Path, module: str, names: list[str]) -> list[Path]:
    """Returns the files in `folder` that `from module import names` would run."""
    parts = module.split(".") if module else []
    paths = [folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
    paths += [folder.joinpath(*parts, name) for name in names]
    return [file for path in paths for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()]


def _is_import(node: ast.AST) -> TypeGuard[ast.Import | ast.ImportFrom]:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _nodes_outside_function_bodies(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the AST nodes of a statement, except for function bodies and decorators.

    A body runs only when it is called, and decorators are assumed to be harmless.
    """
    yield node
    later = list(getattr(node, "decorator_list", ()))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        later += node.body if isinstance(node.body, list) else [node.body]
    for child in ast.iter_child_nodes(node):
        if child not in later:
            yield from _nodes_outside_function_bodies(child)


def _has_effect(node: ast.AST) -> bool:
    """Returns whether this code could affect later imports, as a call or `os.environ[...] = ...` can."""
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", None)) not in _HARMLESS_CALLS
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Import | ast.ImportFrom | ast.AugAssign | ast.Return | ast.Raise | ast.With)


def _may_change_env_before_import(file: Path) -> bool:
    """Returns whether the file might change `os.environ` or `sys.path` before it imports a library.

    A top-level `sys.path.insert(...)` does not count: it happens in every run, so isorun sees its effect in the first
    run.
    """
    module = parse_source(file) or ast.Module([], [])
    always = {statement.value for statement in module.body if isinstance(statement, ast.Expr)}
    steering = [
        node.lineno
        for node in ast.walk(module)
        if isinstance(node, ast.expr) and (_sets_env_variable(node) or (_adds_a_path(node) and node not in always))
    ]
    # An import inside a function counts wherever it is written, since it can run after any line.
    first = min(steering, default=math.inf)
    return bool(steering) and any(
        node.lineno >= first or node not in module.body for node in ast.walk(module) if _imports_a_library(node)
    )


def _imports_a_library(node: ast.AST) -> TypeGuard[ast.Import | ast.ImportFrom]:
    if not _is_import(node):
        return False
    names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    return any(package_of(name) not in _NO_LIBRARIES for name in names)


def _adds_a_path(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "sys.path.insert"


def _sets_env_variable(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return ast.unparse(node.value).endswith("environ")
    setters = ("environ.setdefault", "environ.update", "environ.pop", "putenv", "load_dotenv")
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(setters)
