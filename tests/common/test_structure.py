"""The architecture's rules: layers, where libraries are named, plans, kernels, docstrings and types."""

import ast
import graphlib
import inspect
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    call_metric,
    corrupt_labels,
    list_metric_names,
    list_variants,
    make_blobs,
    select_first_input,
)
from xp_cluster_metrics import options as option_types
from xp_cluster_metrics.backends import Backend
from xp_cluster_metrics.statistics.context import Context

PACKAGE = xcm.__name__
ROOT = Path(xcm.__file__).parent
PATHS = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in sorted(ROOT.rglob("*.py"))}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in PATHS.items()}

# Lowest layer first. A module may import from its layer and from lower ones.
LAYERS = [
    {"_support"},
    {"registry", "settings", "errors", "options"},
    {"backends"},
    {"data"},
    {"statistics"},
    {"engine"},
    {"streaming", "declaration"},
    {"metrics"},
    {
        "evaluation",
        "array_results",
        "neighbor_search",
        "accumulator",
        "comparison",
        "report",
        "scorer",
        "class_methods",
        "clustering_metric",
    },
    {"__init__", "sklearn", "torchmetrics", "distributed", "plot", "plot_ticks"},
]
MAY_NAME_LIBRARIES = {"backends", "data", "sklearn", "torchmetrics", "plot"}
LIBRARY = re.compile("torch|cupy|jax|numba|triton|dask|^get_library$|^is_sparse$|^library$", re.IGNORECASE)


def get_top_level_name(module):
    return module.partition(".")[0]


def iterate_imports(module, tree):
    """Yield the qualified name of every import in `tree`, including those inside functions."""
    parent = ".".join([PACKAGE, *module.split(".")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def find_defining_module(name):
    """Return the module of the package that defines the qualified `name`."""
    parts = name.split(".")[1:]
    prefixes = (parts[:part_count] for part_count in range(len(parts), -1, -1))
    return next(x for part in prefixes for x in (".".join(part), ".".join([*part, "__init__"])) if x in PATHS)


def find_package_imports(module, tree):
    return {
        find_defining_module(name)
        for name in iterate_imports(module, tree)
        if get_top_level_name(name) == PACKAGE
    }


def build_import_graph():
    graph = {module: find_package_imports(module, tree) for module, tree in TREES.items()}
    comparison = ast.parse(PATHS["comparison"].read_text(encoding="utf-8"))
    for node in ast.walk(comparison):
        if isinstance(node, ast.FunctionDef) and node.name == "plot":  # the only permitted upward import
            node.body = [x for x in node.body if find_package_imports("comparison", x) != {"plot"}]
    return graph | {"comparison": find_package_imports("comparison", comparison)}


def test_imports_point_down():
    level, graph = {name: i for i, layer in enumerate(LAYERS) for name in layer}, build_import_graph()
    assert set(level) == set(map(get_top_level_name, PATHS)), "Add each top-level module to LAYERS."
    assert not [
        (a, b) for a in graph for b in graph[a] if level[get_top_level_name(b)] > level[get_top_level_name(a)]
    ]


def test_there_is_no_import_cycle():
    graph = build_import_graph()
    graphlib.TopologicalSorter(graph).prepare()
    graphlib.TopologicalSorter(graph | {"comparison": graph["comparison"] | {"plot"}}).prepare()


def find_library_mentions(module):
    """Return (line, word) for library names in identifiers and single-word strings. Prose is exempt."""
    mentions = set()
    for node in ast.walk(TREES[module]):
        words = [getattr(node, field, None) for field in ("id", "attr", "name", "module", "arg")]
        if isinstance(node, ast.Constant) and module != "settings":  # settings lists the `kernels` values
            words += [node.value] if re.fullmatch(r"[\w.]+", str(node.value)) else []
        mentions |= {(node.lineno, word) for word in words if isinstance(word, str) and LIBRARY.search(word)}
    # The module that implements `distributed` is named after torch.distributed.
    return sorted(x for x in mentions if (module, x[1]) != ("distributed", "data.sharding.torch_distributed"))


def test_no_library_is_named_above_the_backends_and_the_data():
    mentions = {
        module: find_library_mentions(module)
        for module in PATHS
        if get_top_level_name(module) not in MAY_NAME_LIBRARIES
    }
    assert not {module: x for module, x in mentions.items() if x}


def has_host_statistic(tree):
    keywords = (node for node in ast.walk(tree) if isinstance(node, ast.keyword))
    return any(ast.unparse(keyword) == "on_host=True" for keyword in keywords)


def test_only_host_statistics_import_numpy_or_scipy():
    for module, tree in TREES.items():
        uses_host = {"numpy", "scipy"} & set(map(get_top_level_name, iterate_imports(module, tree)))
        if uses_host and get_top_level_name(module) not in {*MAY_NAME_LIBRARIES, "report"}:
            assert get_top_level_name(module) == "statistics" and has_host_statistic(tree), module


UNLISTED_VARIANTS = [
    ("silhouette_index", {"sample_size": 20, "random_state": 0}),
    *(
        (name, {"drop_degenerate": True})
        for name in list_metric_names()
        if "drop_degenerate" in xcm.METRICS[name].options
    ),
]


@pytest.mark.parametrize(("name", "options"), list_variants() + UNLISTED_VARIANTS, ids=str)
def test_every_statistic_that_is_computed_was_planned(name, options, monkeypatch):
    contexts, begin_formula = set(), Context.begin_formula
    monkeypatch.setattr(
        Context, "begin_formula", lambda self, *n: contexts.add(self) or begin_formula(self, *n)
    )
    X, labels = make_blobs(40)
    with xcm.config(kernels="portable"):
        call_metric(
            name, select_first_input(name, X, corrupt_labels(labels)), labels, finite_value=0, **options
        )
    assert any(context.cache for context in contexts)
    for context in contexts:
        assert not {key[0] for key in context.cache} - {key[0] for key in context.plan.statistics}


def test_a_small_det_ratio_makes_few_calls():
    X, labels = make_blobs(150, 4, 3)
    calls, previous_profiler = [], sys.getprofile()

    def record_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(ROOT)):
            calls.append(frame.f_code.co_qualname)

    xcm.det_ratio_index(X, labels)
    sys.setprofile(record_call)
    try:
        xcm.det_ratio_index(X, labels)
    finally:
        sys.setprofile(previous_profiler)
    print(len(calls), "calls")
    assert 0 < len(calls) <= 205, calls


def test_no_formula_reads_its_placeholder_arguments():
    """A formula receives the context in place of every array, and reads it from the last one."""
    violations = []
    for name, metric in xcm.METRICS.items():
        tree = TREES[metric.formula.__module__.removeprefix(f"{PACKAGE}.")]
        (definition,) = (
            node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name
        )
        violations += [
            (name, node.id)
            for statement in definition.body
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and node.id in {"X", "y_true", "options"} - {metric.inputs[-1]}
        ]
    assert not violations


def list_unknown_methods(class_node):
    """Return the public methods in the AST of a `Backend` subclass that override nothing."""
    names = (node.name for node in class_node.body if isinstance(node, ast.FunctionDef))
    return [name for name in names if not name.startswith("_") and not hasattr(Backend, name)]


def test_backend_subclasses_only_override_existing_primitives():
    """A misspelled override would leave the slower portable primitive in use, without any error."""
    (misspelled,) = ast.parse("class A:\n def segment_sum(): ...\n def segment_summ(): ...").body
    assert list_unknown_methods(misspelled) == ["segment_summ"]
    unknown_methods = {
        node.name: list_unknown_methods(node)
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).endswith("Backend") for base in node.bases)
    }
    assert unknown_methods and not any(unknown_methods.values()), unknown_methods


def record_kernel_calls(monkeypatch, kernels):
    """Score large inputs. Return the names of the Numba kernels that were called, and of all of them."""
    called, defined = set(), set()
    package = import_module(f"{PACKAGE}.backends.kernels.numba")
    for _, module in inspect.getmembers(package, inspect.ismodule):
        for name, kernel in list(vars(module).items()):
            if hasattr(kernel, "py_func") and name.endswith("_kernel"):
                defined.add(name)
                monkeypatch.setattr(module, name, lambda *args, n=name, k=kernel: called.add(n) or k(*args))
    (X, labels), (high_dim_features, high_dim_labels) = make_blobs(2**17), make_blobs(5000, 32)
    with xcm.config(kernels=kernels):
        xcm.evaluate(X, labels, corrupt_labels(labels), metrics=["CHI", "DBI", "DRI", "ARS"])
        for name in ("SI", "point_biserial_index", "c_index", "DBCV", "map_at_r", "mAP", "MRR"):
            call_metric(name, X[:600], labels[:600])
        xcm.evaluate(
            high_dim_features[:2000],
            high_dim_labels[:2000],
            metrics={"SI": None, "DHI": {"metric": "manhattan"}},
        )
        xcm.mean_average_precision(X[:600], np.arange(600) // 30)
        xcm.uniformity(high_dim_features[:2000].astype("float32"))
        xcm.silhouette_index(X[:3000], [i // 2 for i in range(3000)])
        xcm.adjusted_rand_score(labels.reshape(2, -1), labels.reshape(2, -1), batch_dims=1)
        xcm.adjusted_rand_score(labels, labels, sample_weight=labels + 1)
        for dtype in ("float16", "float64"):  # updated incrementally, and by merging moments
            xcm.Accumulator("CHI").update(high_dim_features.astype(dtype), high_dim_labels)
        xcm.calinski_harabasz_index(np.asfortranarray(high_dim_features), high_dim_labels)
        for loss in (xcm.mean_squared_error_index, xcm.silhouette_index):
            loss(torch.tensor(high_dim_features[:500], requires_grad=True), high_dim_labels[:500]).backward()
    return called, defined


def test_every_numba_kernel_runs_on_a_large_input(monkeypatch):
    called, defined = record_kernel_calls(monkeypatch, "auto")
    assert called == defined != set()


def test_row_kernels_do_no_reference_counting():
    """Numba's reference counting would cost two atomic operations per row and array."""
    kernel = import_module(f"{PACKAGE}.backends.kernels.numba.residuals").sum_radii_kernel
    uncached = import_module("numba").jit(**kernel.targetoptions)(kernel.py_func)
    X, codes, sums = np.ones((4, 2)), np.zeros(4, np.int64), np.zeros(1)
    uncached(X, codes[:0], codes, sums[:0], X[:1] * 0, X[:0], sums)
    assert sums[0] == pytest.approx(4 * 2**0.5)
    assert "call void @NRT_incref" not in uncached.inspect_llvm(uncached.signatures[0])


def test_no_numba_kernel_runs_when_portable(monkeypatch):
    assert not record_kernel_calls(monkeypatch, "portable")[0]


@pytest.mark.parametrize("name", list_metric_names())
def test_the_docstring_agrees_with_the_registry(name):
    metric, text = xcm.METRICS[name], " ".join(getattr(xcm, name).__doc__.split())
    direction = {"higher": "Higher", "lower": "Lower", None: "Neither direction"}[metric.better]
    assert re.findall(r"(Higher|Lower|Neither direction) is better\.", text) == [direction]
    ranges = re.findall(r"The range is [\[(](\S+), (\S+?)[\])]", text)
    assert [tuple(map(float, bounds)) for bounds in ranges] == [metric.bounds]
    fallbacks = list(map(float, re.findall(r"fallback is (-?\d+(?:\.\d+)?(?:e\+?\d+)?)", text)))
    if fallbacks or "It is defined for any rows" not in text:
        assert fallbacks == [metric.fallback]


def test_the_typed_options_match_the_metric_signatures():
    declared, metric_options = get_type_hints(option_types.MetricOptions), set()
    for name, metric in xcm.METRICS.items():
        hints = get_type_hints(getattr(xcm, name))
        metric_options |= set(metric.options)
        for option in metric.options:
            allowed, accepted = (set(get_args(x) or [x]) for x in (declared.get(option), hints[option]))
            assert accepted <= allowed, (name, option)
        (shared,) = get_args(hints["options"])
        assert set(get_type_hints(shared)) == set(option_types.list_function_options(metric)), name
    assert set(declared) == metric_options | set(get_type_hints(option_types.UndefinedOptions))
    for options_type in (
        option_types.EvaluateOptions,
        option_types.CompareOptions,
        option_types.AccumulatorOptions,
    ):
        assert metric_options <= set(get_type_hints(options_type))


@pytest.mark.skipif(not find_spec("mypy"), reason="mypy is not installed")
def test_a_type_checker_catches_misspelled_options(tmp_path):
    source = inspect.cleandoc("""
        from xp_cluster_metrics import evaluate, silhouette_index
        X, y = [[0.0], [1.0]], [0, 1]
        silhouette_index(X, y, metric="cosine")
        evaluate(X, y, metrics="CHI", n_clusters=2)
        silhouette_index(X, y, metric="cosin")
        evaluate(X, y, metrics="CHI", n_cluster=2)
    """)
    # Exclude site-packages, which mypy takes far longer to analyze than this package.
    flags = ["--no-site-packages", "--follow-imports=silent", "--config-file=", f"--cache-dir={os.devnull}"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "-c", source],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT.parent)},
        capture_output=True,
        text=True,
    )
    errors = re.findall(r":(\d+): error: .*\[([\w-]+)\]", process.stdout)
    assert errors == [("5", "arg-type"), ("6", "call-arg")], process.stdout + process.stderr
