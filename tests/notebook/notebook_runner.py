"""Runs a notebook's code cells where there is no Jupyter: `python notebook_runner.py FILE`.

It stands in for nkcore's magics, and draws the value of each cell as Jupyter would.
"""

import ast
import asyncio
import inspect
import json
import linecache
import sys
import textwrap
from pathlib import Path

import nkcore as nk
from nkcore._notebook import statements


def nk_timeit(line, variables):
    options, statement = statements.split_options(line)
    return statements.time_statement(statement, options, variables)


def as_python(source):
    first, _, rest = source.partition("\n")
    if first == "%%nk_trace":
        return f"with nk.trace() as _trace:\n{textwrap.indent(rest, '    ')}\n_trace"
    return "\n".join(map(line_as_python, source.splitlines()))


def line_as_python(line):
    magic, _, rest = line.partition(" ")
    if magic == "%nk_timeit":
        return f"_nk_timeit({rest!r}, globals())"
    return {"%load_ext nkcore": "", "%nk_memory": "nk.memory_report()"}.get(line, line)


async def run_cell(name, source, variables):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    body = ast.parse(source, name).body
    last = ast.Expression(body.pop().value) if isinstance(body[-1], ast.Expr) else "None"
    for tree, mode in ((ast.Module(body, []), "exec"), (last, "eval")):
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        value = eval(code, variables)
        if code.co_flags & inspect.CO_COROUTINE:
            value = await value
    if hasattr(value, "_repr_html_"):
        assert value._repr_html_().startswith("<div")
    if value is not None:
        print(repr(value))


async def run(path):
    variables = {"__name__": "__main__", "nk": nk, "_nk_timeit": nk_timeit}
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    for number, cell in enumerate(cells, 1):
        await run_cell(f"<cell {number}>", as_python("".join(cell["source"])), variables)
    print(f"ran {len(cells)} cells on {nk.device().kind}")


if __name__ == "__main__":
    asyncio.run(run(Path(sys.argv[1])))
