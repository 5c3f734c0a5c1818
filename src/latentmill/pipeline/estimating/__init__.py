"""`latentmill estimate`: the size and time of a job, from a sample."""
