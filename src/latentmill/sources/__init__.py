"""Internal. Reading episodes. A new format is one module in `formats` and one row of `registry.FORMATS`."""
