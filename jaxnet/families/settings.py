"""Reading `config.json`."""

from collections.abc import Mapping
from typing import Any, NoReturn

from jaxnet.core.layer import Layer
from jaxnet.families.files import Files
from jaxnet.layers.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh

_ACTIVATIONS: dict[str, Layer] = {
    **dict.fromkeys(("gelu", "gelu_python"), GELU()),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), GELU(approximate=True)),
    **dict.fromkeys(("silu", "swish"), SiLU()),
    "relu": ReLU(),
    "leaky_relu": LeakyReLU(),
    "sigmoid": Sigmoid(),
    "tanh": Tanh(),
}
# In any family, these ask for something that no family here does.
_UNSET = "add_cross_attention", "auto_map", "pruned_heads", "quantization_config", "sliding_window"


class Settings:
    """A config's values as attributes, with the defaults that `transformers` has for the family.

    Args:
        aliases: the family's own name for each setting that `transformers` also accepts under a common one.
    """

    def __init__(
        self, files: Files, defaults: dict[str, Any], aliases: Mapping[str, str] | None = None
    ) -> None:
        given = {(aliases or {}).get(name, name): value for name, value in files.config.items()}
        self._name, self._values = files.name, defaults | given
        for name in _UNSET:
            if given.get(name):
                self.refuse(name, given[name])

    def __getattr__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def require(self, **implemented: Any) -> None:
        """Refuse each of these settings if it has another value."""
        for name, value in implemented.items():
            if self.get(name, value) != value:
                self.refuse(name, self._values[name], [value])

    def choice[Choice](self, name: str, value: Any, options: Mapping[str, Choice]) -> Choice:
        return options[value] if value in options else self.refuse(name, value, [*options])

    def activation(self, name: str, value: str | None = None) -> Layer:
        return self.choice(name, value or self._values[name], _ACTIVATIONS)

    def refuse(self, name: str, value: Any, implemented: list[Any] | None = None) -> NoReturn:
        rest = f", only for {', '.join(map(repr, implemented))}" if implemented else ""
        raise ValueError(f"'{self._name}': {name} is not implemented for {value!r:.200}{rest}")
