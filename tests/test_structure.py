"""The rules of docs/architecture.md: floors, interfaces, names and the order of imports."""

import ast
import re
import shutil
from collections import Counter

import pytest
from support import ROOT, run_script

PACKAGE = ROOT / "nkcore"
PAGE = (ROOT / "docs" / "architecture.md").read_text()
# Displays are found by name when the first is shown.
NAMED_LATE = {("_base/display.py", "_notebook")}


def sources(package=PACKAGE):
    paths = {*package.rglob("*.py"), *package.glob("kernels/*.py")}
    return {str(path.relative_to(package)): ast.parse(path.read_text()) for path in sorted(paths)}


def floors():
    rows = re.findall(r"^ *(\d+)  ((?:\w+/ )+)", PAGE, re.MULTILINE)
    return {name: int(floor) for floor, names in rows for name in re.findall(r"\w+", names)}


def modules_named_in(path, tree):
    """By any import at any depth, relative ones too, or in a string for `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = ["nkcore", *path.split("/")][: -node.level] if node.level else []
            module = ".".join([*above, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from re.findall(r"nkcore\.\w+", ast.unparse(node))


def upward_imports(package):
    """With every import going down, there can be no circle between packages."""
    floor_of, found = floors(), set()
    front_door = floor_of["_cli"] - 0.5  # The package itself, which has every public name.
    for path, tree in sources(package).items():
        own = path.partition("/")[0]
        own_floor = {"__init__.py": front_door, "__main__.py": 99}.get(own) or floor_of[own]
        for module in modules_named_in(path, tree):
            top, other, *_ = *module.split("."), "__init__"
            if top == "nkcore" and other != own and floor_of.get(other, front_door) >= own_floor:
                found.add((path, other))
    return found


def test_a_package_imports_only_from_lower_floors():
    assert upward_imports(PACKAGE) == NAMED_LATE


@pytest.mark.parametrize(
    ("planted", "other"),
    [
        ("from nkcore._device import Device", "_device"),
        ("def late():\n    if True:\n        import nkcore._ops.fill", "_ops"),
        ("if TYPE_CHECKING:\n    from nkcore._array.array import Array", "_array"),
        ("class Late:\n    def late(self):\n        from .._memory import heap", "_memory"),
        ("from nkcore import _compiler", "_compiler"),  # on the same floor
        ("from nkcore import Array", "Array"),
        ("import nkcore", "__init__"),
        ("importlib.import_module('nkcore._kernel.core')", "_kernel"),
    ],
)
def test_a_planted_circle_is_found(tmp_path, planted, other):
    copy = shutil.copytree(PACKAGE / "_runtime", tmp_path / "_runtime")
    with (copy / "history.py").open("a") as file:
        file.write(planted + "\n")
    assert upward_imports(tmp_path) == {("_runtime/history.py", other)}


def test_every_package_has_a_floor_and_no_module_is_loose():
    assert {path.partition("/")[0] for path in sources()} == {
        *floors(),
        "__init__.py",
        "__main__.py",
    }


def test_the_back_ends_do_not_import_each_other():
    for path, tree in sources(PACKAGE).items():
        for own, other in (("cpu", "cuda"), ("cuda", "cpu")):
            if path.startswith(f"_backends/{own}/"):
                assert not any(
                    f"_backends.{other}" in name for name in modules_named_in(path, tree)
                )


def test_no_two_classes_share_a_name():
    nodes = [node for tree in sources().values() for node in ast.walk(tree)]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def private_names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def private_names_used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.count(".") > 1:
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # generated code
            yield from re.findall(r"(?:launch|given|^)\.(_\w+)", node.value)


def reaches_in(tree, ours):
    used = set(private_names_used_in(tree)) - set(private_names_defined_in(tree))
    return {name for name in used & ours if re.match("_[^_]", name)}


def all_private_names():
    return {name for tree in sources().values() for name in private_names_defined_in(tree)}


def test_only_the_listed_private_attributes_are_used_by_other_modules():
    table = PAGE.partition("| Private attribute")[2].partition("\n\n")[0]
    listed = {
        (path, name)
        for _, names, paths, _ in (row.split("|") for row in table.splitlines()[2:])
        for name in re.findall(r"\._\w+", names)
        for path in re.findall(r"[\w/]+\.py", paths)
    }
    ours = all_private_names() - {
        "_C",
        "_can_compile",
        "_from_dlpack",
        "_name",
        "_numba_type_",
        "_pid",
    }  # Other libraries have these too.
    found = {
        (path, f".{name}")
        for path, tree in sources().items()
        if path not in ("_array/__init__.py", "_kernel/__init__.py")  # They re-export for pickles.
        for name in reaches_in(tree, ours)
    }
    assert found == listed


def test_any_order_of_imports_gives_the_same_callbacks():
    script = f"""
        import importlib, os, random, sys, types

        # Without the front door, which would import everything in its own order.
        sys.modules["nkcore"] = types.ModuleType("nkcore")
        sys.modules["nkcore"].__path__ = [{str(PACKAGE)!r}]
        paths = {[path for path in sources() if path.startswith(tuple(floors().keys() - {"_cli"}))]}
        names = [f"nkcore.{{p[:-3].replace('/', '.').removesuffix('.__init__')}}" for p in paths]
        optional = "_compiler.", "cuda.", "interop._", "kernels", "magics"
        names = [name for name in names if not any(part in name for part in optional)]
        random.Random(os.environ["SEED"]).shuffle(names)
        for name in names:
            importlib.import_module(name)
        for name, phase in vars(sys.modules["nkcore._runtime.hooks"]).items():
            if isinstance(phase, list):
                print(name, [f"{{one.__module__}}.{{one.__qualname__}}" for one in phase])
    """
    printed = {run_script(script, SEED=str(seed)) for seed in range(6)}
    assert len(printed) == 1
    assert "lender._collect" in printed.pop()
