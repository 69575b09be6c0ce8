"""Hides an optional dependency of jsonschema from the tests' child processes.

The real module builds its parsers on import, which adds seconds to every run of nbval, `refresh`
and JupyterLab. jsonschema uses it only for the "iri" formats, which notebooks do not have.
"""

raise ImportError("rfc3987_syntax is hidden from the tests' child processes")
