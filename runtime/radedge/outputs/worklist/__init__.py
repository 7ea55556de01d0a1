"""``report.html``: a run's studies, most suspicious first, as one page that works offline."""

from radedge.outputs.worklist.page import write_worklist

__all__ = ["write_worklist"]
