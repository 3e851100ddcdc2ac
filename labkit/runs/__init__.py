"""A notebook's metrics, executing notebooks, and the report. Nothing here needs torch."""
