"""The argument checks, the step counters and the records that several layers share."""
