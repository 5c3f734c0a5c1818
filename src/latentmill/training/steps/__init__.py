"""The list of steps that a batch goes through after it is read."""
