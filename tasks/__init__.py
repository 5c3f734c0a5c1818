"""Internal. Thin Prefect tasks over the pipeline's functions. Arrays never pass through them."""
