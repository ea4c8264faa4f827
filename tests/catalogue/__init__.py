"""Every layer in the configurations that the generic tests run through. Each module here adds its CASES."""

import importlib
import pkgutil

CASES = {
    name: case
    for module in pkgutil.iter_modules(__path__)
    for name, case in getattr(importlib.import_module(f"{__name__}.{module.name}"), "CASES", {}).items()
}
