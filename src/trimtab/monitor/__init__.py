"""One model's loop over its versions: blocks in; policies, alerts and status out."""

from trimtab.monitor.monitor import Monitor, MonitorOutput

__all__ = ["Monitor", "MonitorOutput"]
