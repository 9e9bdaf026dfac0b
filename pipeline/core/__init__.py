"""What every other package needs: results, errors, progress and child processes."""
