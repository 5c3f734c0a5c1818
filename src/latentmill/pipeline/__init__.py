"""Plan, encode, publish: the plain functions behind both `latentmill run` and the Prefect flow."""
