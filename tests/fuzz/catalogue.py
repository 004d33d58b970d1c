"""The fuzz targets by name. Importing one imports the part of the package that it tests."""

import pkgutil

TARGETS = {
    "tensors": "core:Tensors",
    "plans": "core:Plans",
    "keys": "core:Keys",
    "manifests": "bundles:Manifests",
    "halves": "bundles:Halves",
    "requests": "bodies:Requests",
    "replies": "replies:Replies",
    "compact": "compact:CompactMessages",
    "graphs": "graphs:ClientGraphs",
    "tables": "tables:Tables",
    "arrays": "tables:Arrays",
}


def target_class(name):
    return pkgutil.resolve_name(f"{__package__}.{TARGETS[name]}")
