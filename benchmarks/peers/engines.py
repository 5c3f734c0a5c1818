"""Starting Ray and Daft on this machine alone, with nothing reported to their makers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from benchmarks import ROOT
from benchmarks.common.measure import CORES


@contextmanager
def local_ray() -> Iterator[ModuleType]:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the latter: loopback
    os.environ |= {"RAY_worker_niceness": "0"}  # the priority that the other contenders have
    _share_modules_with_workers()
    import ray

    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_cpus=3 * CORES,  # Ray sets slots aside for each stage, which on a small machine would leave cores idle
        logging_level="error",
        log_to_driver=False,
    )
    context = ray.data.DataContext.get_current()
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context.enable_progress_bars = False
    context.wait_for_min_actors_s = 300  # so that no work starts while a model is still loading
    try:
        yield ray
    finally:
        ray.shutdown()


def local_daft() -> ModuleType:
    # Daft reports its import, so these have to be set first.
    os.environ |= {"DO_NOT_TRACK": "true", "SCARF_NO_ANALYTICS": "true", "DAFT_ANALYTICS_ENABLED": "0"}
    os.environ |= {"DAFT_RUNNER": "native", "DAFT_PROGRESS_BAR": "0"}
    _share_modules_with_workers()
    import daft

    daft.set_execution_config(maintain_order=False)  # so that one slow file does not hold up the others
    return daft


def _share_modules_with_workers() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
