"""Fills the reference pages from the package's exports: a line `<!-- exports: FAMILY -->` becomes that family's."""

import re

from torch_corrmetrics import _exports


def on_page_markdown(markdown, **_):
    def entries(match):
        names = _exports.get_family_names(match[1])
        return "\n\n".join(f"::: torch_corrmetrics.{_exports.MODULES[name]}.{name}" for name in names)

    return re.sub(r"<!-- exports: (\w+) -->", entries, markdown)
