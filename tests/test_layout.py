"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import streambank as sb

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "store": {"store", "errors", "layers", "values"},
    "analysis": {"analysis", "errors", "layers", "values"},
    "workers": {"workers", "store", "errors", "layers", "values"},
}


def modules():
    """Each module's name within the package, and the names that it imports."""
    for path in [p for folder in ("streambank", *MAY_IMPORT) for p in (ROOT / folder).rglob("*.py")]:
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "streambank"]
        ours, others = set(), set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("streambank."):
                module = node.module.removeprefix("streambank.")
                is_package = (ROOT / node.module.replace(".", "/")).is_dir()
                ours |= {f"{module}.{alias.name}" for alias in node.names} if is_package else {module}
            elif isinstance(node, ast.Import | ast.ImportFrom):
                others |= {
                    name.split(".")[0]
                    for name in ([node.module] if hasattr(node, "module") else [a.name for a in node.names])
                }
        yield ".".join(parts), ours, others


def test_layers_import_only_downwards_and_without_cycles():
    for name, ours, others in modules():
        if (layer := name.split(".")[0]) in MAY_IMPORT:
            assert {each.split(".")[0] for each in ours} <= MAY_IMPORT[layer] and "streambank" not in others, name
        assert "ray" not in others or name == "workers.executors.ray_session"
        assert layer != "store" or not others & {"torch", "transformers"}, name
    assert list(TopologicalSorter({name: ours for name, ours, _ in modules()}).static_order())


def test_the_study_uses_the_public_interface():
    for name, ours, _ in modules():
        if name.startswith("confidence."):
            assert {each for each in ours if not each.startswith("confidence")} <= {
                "errors",
                "options",
                "values",
                "analysis.plots.canvas",
                "studies.outputs",
                "studies.config_files",
            }, name


def test_every_public_name_loads_and_is_documented():
    manual = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert [name for name in sb.__all__ if not (getattr(sb, name).__doc__ and f"sb.{name}" in manual)] == []
