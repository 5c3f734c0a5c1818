"""Running models. A new family is one module in `models` and one row of `families.FAMILIES`."""
