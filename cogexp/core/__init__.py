"""What every other package stands on: errors, files, the store, results and the config."""
