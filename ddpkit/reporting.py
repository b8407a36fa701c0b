"""What notebooks/report.ipynb imports. The code is in ddpkit/report."""

from .report.evidence import Evidence
from .report.plan import Plan

__all__ = ["Evidence", "Plan"]
