"""Every metric class, with small inputs. The tests in `tests/common` run on each entry.

Each module in this package besides `case` lists one family's entries in `CASES`.
"""

import importlib
import pkgutil


def all_cases():
    """Return the `CASES` of all families."""
    modules = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "case"]
    return [case for name in modules for case in importlib.import_module(f"{__name__}.{name}").CASES]
