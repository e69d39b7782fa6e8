"""The plan that a researcher writes, and the frozen study that hospitals approve."""
