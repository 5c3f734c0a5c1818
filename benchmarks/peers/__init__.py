"""latentmill against Ray Data, Daft and tuned scripts."""
