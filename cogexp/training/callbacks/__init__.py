"""What watches the loop. None of these changes a step; early stopping only ends the run."""
