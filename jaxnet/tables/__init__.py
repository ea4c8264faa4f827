"""From a table of numbers, categories and dates to a model. It needs the `tables` extra."""

from jaxnet.core.extras import require_extra

require_extra("tables", "jaxnet.sklearn and the command line", "narwhals", "pyarrow", "sklearn")
