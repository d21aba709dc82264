"""What torch-xla did while a block ran."""

from contextlib import contextmanager
from types import SimpleNamespace


def run_pending():
    import torch_xla
    from torch_xla.core import xla_model

    torch_xla.sync(wait=True)
    xla_model.wait_device_ops()


@contextmanager
def xla_activity():
    """Keep the block's results alive, or XLA has nothing to run."""
    from torch_xla.debug import metrics

    run_pending()
    metrics.clear_all()
    activity = SimpleNamespace()
    yield activity
    run_pending()

    def count(name):
        return (metrics.metric_data(name) or (0,))[0]

    activity.fallbacks = metrics.executed_fallback_ops()
    activity.executions = count("ExecuteTime")
    activity.compilations = count("CompileTime")
    activity.transfers_to_host = count("TransferFromDeviceTime")
