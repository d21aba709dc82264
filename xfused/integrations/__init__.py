"""Other libraries' types and models. None of those libraries is imported before it is met."""

from xfused.dispatch.dispatcher import adapters
from xfused.integrations import arrays, dtensor

adapters.extend([arrays.ADAPTER, dtensor.ADAPTER])
