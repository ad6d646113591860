"""What several layers share: dtypes, layouts, and the records that compiled code reads."""
