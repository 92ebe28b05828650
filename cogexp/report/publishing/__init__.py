"""What leaves the run folder: dashboards, the model card, and the Hub."""
