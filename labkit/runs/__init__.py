"""A notebook's metrics, executing notebooks, baselines and the report. Nothing here needs torch."""
