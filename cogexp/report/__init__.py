"""From run folders to tables, a pick, report.html and dashboards."""
