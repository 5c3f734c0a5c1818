"""`latentmill.Processor`: what `Windows` does to a dataset, for new frames, instructions and states."""
