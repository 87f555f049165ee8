"""What every layer needs: errors, parsing of settings, time and threads."""
