"""Runs numba-cuda's own tests under nkcore, and prints how many pass.

    python tests/numba_cuda_suite.py stock.json --stock     # on a GPU, for a baseline
    python tests/numba_cuda_suite.py ours.json --baseline stock.json

The tests come with numba-cuda, and also need `filecheck` and `cffi`. Each file runs in a process of
its own. Files that the results already have are not run again, so a run that was cut short goes on.
`--only vecadd` tries the set-up in seconds.
"""

import argparse
import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent
FOLDERS = "cudapy", "doc_examples"
# Of the tests of the driver's wrappers, those of the documented host API.
HOST_API = """array_attr cuda_array_slicing cuda_devicerecord cuda_ndarray detect events host_alloc
managed_alloc pinned profiler select_device streams"""
# Files that test numba-cuda's compiler passes, debug information, cache files and own warnings.
INTERNAL_FILES = """analysis byteflow caching compiler copy_propagate debug debuginfo
debuginfo_types flow_control gufunc_scheduling inspect ir ir_utils launch_config_sensitive lineinfo
tracing typeconv typeinfer warning"""
# A test is left out, whether or not it passes, if it or a method that it calls has one of these.
INTERNAL = re.compile(
    r"inspect_(llvm|asm|sass|types|lto)|compile_ptx|cuda\.compile|assertFileCheck|_codelibrary"
    r"|\._(func|dummy|cache|type_annotation|compiler)\b|launchconfig|pipeline_class|rtsys"
    r"|patch\.object|\.deallocations|\.cooperative\b"
)
ERROR_TEXT = re.compile(r"assertRaisesRegex|raises\(.*match=|\.exception\b|assertWarns|catch_warn")
CONFTEST = """
import numpy, pytest

vars(numpy).setdefault("row_stack", lambda tup: numpy.vstack(tup))  # NumPy 2.5 has removed it.
from numba.cuda.tests.support import MemoryLeakMixin

MemoryLeakMixin.setUp = MemoryLeakMixin.tearDown = lambda self: None  # It reads internal counters.

@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):  # Their base class asks for it.
    request.cls._dump_failed_filechecks = False
"""


def files_in(tests):
    wanted = [path for folder in FOLDERS for path in sorted((tests / folder).glob("test_*.py"))]
    wanted += [tests / "cudadrv" / f"test_{name}.py" for name in HOST_API.split()]
    return [path for path in wanted if path.stem[5:] not in INTERNAL_FILES.split()]


def source_of(test, tree):
    """With the functions and methods of its file that it reaches."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    owner, _, name = test.partition("[")[0].rpartition(".")
    classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == owner]
    own = [node for kind in classes for node in kind.body if getattr(node, "name", "") == name]
    reached = own or [node for node in functions if node.name == name]
    for function in reached:  # It grows meanwhile.
        called = set(re.findall(r"(?:self\.|(?<![.\w]))(\w+)\(", ast.unparse(function.body)))
        called -= {node.name for node in ast.walk(function) if isinstance(node, ast.FunctionDef)}
        reached += [node for node in functions if node.name in called and node not in reached]
    return "\n".join(map(ast.unparse, reached))


def kind_of(test, tree):
    source = source_of(test, tree)
    if INTERNAL.search(source):
        return "internals"
    return "error texts" if ERROR_TEXT.search(source) else "counted"


def environment():
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths}


def describe_device(is_stock):
    """Without these, every file would fail, and be kept in the results as done."""
    if missing := [name for name in ("filecheck", "cffi", "pytest_timeout") if not find_spec(name)]:
        sys.exit(f"the tests need {', '.join(missing)}")
    code = "" if is_stock else "import nkcore; nkcore.interop.replace_numba_cuda(); "
    code += "from numba import cuda; print(cuda.get_current_device())"
    if subprocess.run([sys.executable, "-c", code], env=environment()).returncode:
        sys.exit("there is no device to run the tests on")


def run_file(path, is_stock):
    report, log = path.with_suffix(".xml"), path.with_suffix(".log")
    command = [sys.executable, "-m", "pytest", str(path), f"--junitxml={report}", "--tb=short"]
    command += ["--timeout=300", "--timeout-method=thread"]
    command += [] if is_stock else ["-p", "pytest_nkcore", "--nk-numba"]
    with log.open("w") as file:  # A child that outlived a crash would hold a pipe open.
        given = {"cwd": path.parents[2], "env": environment(), "stdout": file, "stderr": file}
        status = subprocess.run(command, **given).returncode
    if status not in (0, 1, 5) or not report.exists():
        return {"": ["crashed", log.read_text(errors="replace")[-3000:]]}
    results = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}"
        problems = [*case.iter("failure"), *case.iter("error")]
        if problems and "Unexpected success" in problems[0].get("message", ""):
            results[name] = ["skipped"]  # numba-cuda fails it, as it expects to.
        elif problems:
            results[name] = [
                "failed",
                problems[0].get("message", ""),
                (problems[0].text or "")[-3000:],
            ]
        else:
            results.setdefault(name, ["passed" if case.find("skipped") is None else "skipped"])
    return results


def summarize(results, baseline, tests):
    counts = {kind: Counter() for kind in ("counted", "error texts", "internals")}
    if baseline is not None:
        if lacking := [file for file in results if "" in baseline.get(file, [""])]:
            print(f"not counted, because the baseline lacks them or they crashed in it: {lacking}")
        results = {file: outcomes for file, outcomes in results.items() if file not in lacking}
    for file, outcomes in results.items():
        tree = ast.parse((tests / file).read_text())
        theirs = baseline and {t for t, (was, *_) in baseline[file].items() if was == "passed"}
        for test in sorted(outcomes if baseline is None else theirs):
            outcome, *why = outcomes.get(test) or ["failed", "it did not run"]
            counts[kind := kind_of(test, tree)][outcome] += 1
            if kind == "counted" and why:
                print(f"{outcome}: {file} {test}: {' '.join(why[0].split())[:150]}")
    for kind, count in counts.items():
        # A test that skips itself only under nkcore has not passed.
        total = count.total() - (count["skipped"] if baseline is None else 0)
        share = f"{count['passed']} of {total} pass ({count['passed'] / max(total, 1):.1%})"
        print(f"{kind}: {share}; {dict(count)}")
    crashed = [file for file, outcomes in results.items() if "" in outcomes]
    print(f"{len(results)} files, of which these crashed: {crashed or 'none'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="a JSON file, which is added to")
    parser.add_argument("--stock", action="store_true", help="run them without nkcore")
    parser.add_argument("--baseline", type=Path, help="count only what passes in these results")
    parser.add_argument("--again", default="^$", help="a pattern of the files to run again")
    parser.add_argument("--only", default="", help="a pattern of the files to run at all")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("-j", type=int, default=cores, help="processes at a time")
    options = parser.parse_args()
    baseline = options.baseline and json.loads(options.baseline.read_text())
    describe_device(options.stock)
    installed = metadata.distribution("numba-cuda").locate_file("numba_cuda/numba/cuda/tests")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        # In place, pytest would import the folders above them under other names.
        tests = Path(folder) / "upstream"
        shutil.copytree(installed, tests)
        Path(folder, "conftest.py").write_text(CONFTEST)
        names = [str(path.relative_to(tests)) for path in files_in(tests)]
        results = {name: results[name] for name in names if name in results}
        names = [name for name in names if name not in results or re.search(options.again, name)]
        with ThreadPoolExecutor(options.j) as pool:
            names = [name for name in names if re.search(options.only, name)]
            runs = {pool.submit(run_file, tests / name, options.stock): name for name in names}
            for run in as_completed(runs):  # So a run that is cut short loses no finished file.
                results[runs[run]] = run.result()
                unfinished = options.results.with_suffix(".part")
                unfinished.write_text(json.dumps(results, indent=1, sort_keys=True))
                unfinished.replace(options.results)
        summarize(results, baseline, tests)


if __name__ == "__main__":
    main()
