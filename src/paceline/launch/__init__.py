"""Starting and supervising jobs.

A launcher starts an agent on each host, and each agent starts that host's workers. This package never imports torch.
"""

from paceline.launch.launcher import fan_out

__all__ = ["fan_out"]
