"""Reading published datasets: what `latentmill.open` returns, and the exports."""
