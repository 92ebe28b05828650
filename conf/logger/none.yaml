# The run folder still gets metrics.jsonl, result.json and report.html.
name: none
