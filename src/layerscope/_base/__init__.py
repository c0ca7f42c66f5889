"""What every part may use: errors, files, units, progress and child processes."""
