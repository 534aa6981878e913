"""Run policies: planning, limits, loop detection, answer review and outage handling."""
