# Stop after training.
enabled: false
