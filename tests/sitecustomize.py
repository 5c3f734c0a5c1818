"""Python runs this file when it starts any process of the tests, because conftest.py puts its folder on PYTHONPATH.

The tests start about a hundred processes that import Prefect or torch, and a third of such a start goes to the garbage
collector, which finds nothing.
"""

import atexit
import gc

gc.set_threshold(100_000, 20, 50)
atexit.register(gc.freeze)  # runs last, and spares the collections at exit
