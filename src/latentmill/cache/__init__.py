"""Reading published datasets: what `latentmill.open` returns."""
