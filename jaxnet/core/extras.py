"""Optional dependencies."""

from importlib.util import find_spec


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Say what to install, if any of the modules is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ModuleNotFoundError(
            f"{missing[0]} is needed for {feature}. Install jaxnet-toolkit with its '{extra}' extra: "
            f'in a checkout, pip install ".[{extra}]"',
            name=missing[0],
        )
